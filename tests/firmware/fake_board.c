/* A board on virtual time. It reads one command a line, prints what the bridge does as
 * "EVENT MICROSECONDS VALUE" lines, and ends each answer with a full stop. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "board.h"
#include "bridge.h"
#include "framing.h"

enum { PORT_BYTES = 1024, TURNAROUND_US = 192, BYTE_US = 32, ACK_ENDS_US = 544, AIR_FRAMES = 64 };

static const uint64_t NEVER = UINT64_MAX;
static uint64_t now_us, steps;
static uint64_t port_idle_at_ns, transmitted_at_us = NEVER, ack_at_us = NEVER;
static uint32_t baud = BOOT_BAUD;
static uint8_t ack[3] = {0x02, 0x00};

/* Faults, each set by the command of its name. */
static uint64_t busy_assessments, lost_acks, stuck, port_blocked;

static uint8_t input[1 << 16];
static size_t input_length, input_read;

static struct {
    int length;
    uint8_t bytes[RADIO_MAX_BYTES];
} air[AIR_FRAMES];
static size_t air_written, air_read;

static void show_bytes(const char *event, const uint8_t *bytes, size_t length)
{
    printf("%s %llu ", event, (unsigned long long)now_us);
    for (size_t i = 0; i < length; i++)
        printf("%02x", bytes[i]);
    printf("\n");
}

static void show(const char *event, uint64_t value)
{
    printf("%s %llu %llu\n", event, (unsigned long long)now_us, (unsigned long long)value);
}

static void arrive(const uint8_t *bytes, size_t length)
{
    assert(air_written - air_read < AIR_FRAMES && length <= RADIO_MAX_BYTES);
    air[air_written % AIR_FRAMES].length = length ? (int)length : RADIO_DAMAGED;
    memcpy(air[air_written++ % AIR_FRAMES].bytes, bytes, length);
}

uint64_t board_eui64(void) { return 0x00124B0001020304u; }
uint8_t board_reset_cause(void) { return 1; }
uint32_t board_now_us(void) { return (uint32_t)now_us; }
uint32_t board_radio_noise(void) { return 0; }

size_t board_serial_read(uint8_t *bytes, size_t capacity)
{
    size_t count = input_length - input_read < capacity ? input_length - input_read : capacity;
    memcpy(bytes, input + input_read, count);
    input_read += count;
    return count;
}

static uint64_t byte_ns(void) { return 10000000000u / baud; }

size_t board_serial_room(void)
{
    if (port_idle_at_ns < now_us * 1000)
        port_idle_at_ns = now_us * 1000;
    return port_blocked ? 0 : PORT_BYTES - (size_t)((port_idle_at_ns - now_us * 1000) / byte_ns());
}

void board_serial_write(const uint8_t *bytes, size_t length)
{
    assert(length <= board_serial_room());
    port_idle_at_ns += length * byte_ns();
    show_bytes("serial", bytes, length);
}

bool board_serial_set_baud(uint32_t wanted)
{
    if (port_idle_at_ns > now_us * 1000)
        return false;
    baud = wanted;
    show("baud", baud);
    return true;
}

void board_radio_start(const radio_settings *settings)
{
    transmitted_at_us = ack_at_us = NEVER;
    show("start", settings->channel);
}

void board_radio_stop(void) { show("stop", 0); }

bool board_radio_transmit(const uint8_t *frame, size_t length)
{
    if (busy_assessments > 0) {
        show("busy", busy_assessments--);
        return false;
    }
    show_bytes("transmit", frame, length);
    transmitted_at_us = stuck ? NEVER : now_us + TURNAROUND_US + (length + 8) * BYTE_US;
    if (lost_acks > 0) {
        lost_acks--;
    } else if (!stuck && frame[0] & 0x20) {
        ack[2] = frame[2];
        ack_at_us = transmitted_at_us + ACK_ENDS_US;
    }
    return true;
}

bool board_radio_transmitted(void) { return now_us >= transmitted_at_us; }

int board_radio_receive(uint8_t frame[RADIO_MAX_BYTES], int8_t *rssi_dbm)
{
    if (air_read == air_written)
        return RADIO_NOTHING;
    memcpy(frame, air[air_read % AIR_FRAMES].bytes, RADIO_MAX_BYTES);
    *rssi_dbm = -60;
    return air[air_read++ % AIR_FRAMES].length;
}

/* Wakes the bridge only when it asked to be woken or the radio has news, as a real board does. */
static void run(uint64_t duration_us)
{
    uint64_t end_us = now_us + duration_us;
    do {
        if (now_us >= ack_at_us) {
            ack_at_us = NEVER;
            arrive(ack, sizeof ack);
        }
        uint32_t sleep_us;
        do
            steps++;
        while ((sleep_us = bridge_step()) == 0);
        assert(sleep_us <= 100000);
        uint64_t wakes_us[] = {now_us + sleep_us, transmitted_at_us, ack_at_us};
        uint64_t next_us = end_us;
        for (size_t i = 0; i < 3; i++)
            if (wakes_us[i] > now_us && wakes_us[i] < next_us)
                next_us = wakes_us[i];
        now_us = next_us;
    } while (now_us < end_us);
}

static size_t from_hex(const char *text, uint8_t *bytes)
{
    size_t length = 0;
    for (; text[0] && text[1]; text += 2)
        bytes[length++] = (uint8_t)strtoul((char[]){text[0], text[1], 0}, NULL, 16);
    return length;
}

static void deframe_all(const uint8_t *bytes, size_t count)
{
    deframer state = {0};
    for (size_t i = 0; i < count; i++) {
        int length = deframe(&state, bytes[i]);
        if (length > 0)
            show_bytes("message", state.message, (size_t)length);
        else if (length == DEFRAME_DAMAGED)
            show("damaged", 0);
    }
}

static void obey(const char *command, const char *argument)
{
    static uint8_t bytes[sizeof input], wire[MAX_WIRE_BYTES];
    size_t length = from_hex(argument, bytes);
    uint64_t number = strtoull(argument, NULL, 10);
    if (!strcmp(command, "serial")) {
        memcpy(input, bytes, input_length = length);
        input_read = 0;
        run(0);
    } else if (!strcmp(command, "air")) {
        arrive(bytes, length);
    } else if (!strcmp(command, "run")) {
        run(number);
    } else if (!strcmp(command, "enframe")) {
        show_bytes("wire", wire, enframe(bytes, length, wire));
    } else if (!strcmp(command, "deframe")) {
        deframe_all(bytes, length);
    } else if (!strcmp(command, "steps")) {
        show("steps", steps);
    } else if (!strcmp(command, "busy_assessments")) {
        busy_assessments = number;
    } else if (!strcmp(command, "lost_acks")) {
        lost_acks = number;
    } else if (!strcmp(command, "stuck")) {
        stuck = number;
    } else if (!strcmp(command, "port_blocked")) {
        port_blocked = number;
    } else {
        abort();
    }
}

int main(void)
{
    static char line[2 * sizeof input];
    bridge_start();
    for (;;) {
        puts(".");
        fflush(stdout);
        if (!fgets(line, sizeof line, stdin))
            return 0;
        const char *command = strtok(line, " \n"), *argument = strtok(NULL, "\n");
        obey(command, argument ? argument : "");
    }
}
