#include "bridge.h"

#include <string.h>

#include "board.h"
#include "bytes.h"
#include "framing.h"
#include "mac.h"

static const char FIRMWARE[] = "gotl bridge " GOTL_VERSION;

enum {
    PROTOCOL_VERSION = 2,
    SLOTS = 16,
    HOST_SILENCE_US = 2000000,
    MAX_SLEEP_US = 100000,
    BAUD_RETRY_US = 100,
    READ_BYTES = 64,
    /* Received frames leave this much of the port's buffer to reports, which also caps their wait. */
    REPORT_RESERVE_BYTES = 512,
};

enum { HELLO = 0x01, CONFIGURE, SEND, POLL };
enum { INFO = 0x81, CONFIGURED, DONE, STATUS, RECEIVED };
/* The least lengths. Whatever follows is a later version's, and is skipped. */
enum {
    HELLO_BYTES = 2,
    CONFIGURE_BYTES = 12,
    SEND_HEAD_BYTES = 5,
    POLL_BYTES = 2,
    INFO_HEAD_BYTES = 13,
    RECEIVED_HEAD_BYTES = 5,
};

/* In the order of the status message. The first five are also the outcomes of a frame. */
typedef enum {
    SENT,
    NO_ACK,
    CHANNEL_BUSY,
    QUEUE_FULL,
    RADIO_FAULTS,
    RETRIES,
    FRAMES_RECEIVED,
    DUPLICATES,
    AIR_ERRORS,
    SERIAL_ERRORS,
    SERIAL_OVERFLOWS,
    COUNTERS
} counter;

typedef struct {
    uint16_t destination;
    uint8_t id;
    uint8_t length;
    uint8_t payload[MAC_MAX_PAYLOAD_BYTES];
} slot;

static bool configured;
static uint32_t host_heard_us;
static uint32_t next_baud; /* zero once the port has taken it */
static uint32_t counters[COUNTERS];
static deframer from_host;
static mac radio;
static slot queue[SLOTS]; /* a ring; the MAC works on its first frame */
static size_t queue_first;
static size_t queue_length;

static slot *queued(size_t place) { return &queue[(queue_first + place) % SLOTS]; }

/* Whole or not at all: half a message would only cost the host an error. */
static void tell_host(const uint8_t *message, size_t length)
{
    uint8_t wire[MAX_WIRE_BYTES];
    size_t wire_length = enframe(message, length, wire);
    size_t reserve = message[0] == RECEIVED ? REPORT_RESERVE_BYTES : 0;
    if (board_serial_room() >= wire_length + reserve)
        board_serial_write(wire, wire_length);
    else
        counters[SERIAL_OVERFLOWS]++;
}

static void tell_info(void)
{
    uint8_t message[INFO_HEAD_BYTES + sizeof FIRMWARE - 1] = {
        INFO, PROTOCOL_VERSION, configured, board_reset_cause(), SLOTS,
    };
    uint64_t eui64 = board_eui64();
    put32(message + 5, (uint32_t)eui64);
    put32(message + 9, (uint32_t)(eui64 >> 32));
    memcpy(message + INFO_HEAD_BYTES, FIRMWARE, sizeof FIRMWARE - 1);
    tell_host(message, sizeof message);
}

static void tell_done(uint8_t id, counter outcome, uint8_t attempts)
{
    uint8_t message[] = {DONE, id, (uint8_t)outcome, attempts};
    counters[outcome]++;
    tell_host(message, sizeof message);
}

static void tell_status(uint8_t token)
{
    uint8_t message[3 + sizeof counters + SLOTS] = {STATUS, token};
    size_t length = 2;
    for (size_t i = 0; i < COUNTERS; i++, length += 4)
        put32(message + length, counters[i]);
    message[length++] = (uint8_t)queue_length;
    for (size_t place = 0; place < queue_length; place++)
        message[length++] = queued(place)->id;
    tell_host(message, length);
}

static void configure(const uint8_t *message)
{
    radio_settings settings = {
        .channel = message[1],
        .pan = get16(message + 2),
        .address = get16(message + 4),
        .power_dbm = (int8_t)message[6],
    };
    uint32_t baud = get32(message + 7);
    uint8_t retries = message[11];
    bool accepted = settings.channel >= 11 && settings.channel <= 26 && settings.pan != MAC_BROADCAST
                    && settings.address <= MAC_MAX_ADDRESS && settings.power_dbm >= -24
                    && settings.power_dbm <= 7 && (baud == BOOT_BAUD || baud == 230400 || baud == 460800)
                    && retries <= MAC_MAX_RETRIES;
    if (accepted) {
        configured = true;
        queue_length = 0;
        next_baud = baud;
        mac_start(&radio, &settings, retries);
    }
    uint8_t answer[] = {CONFIGURED, accepted};
    tell_host(answer, sizeof answer);
}

static void enqueue(const uint8_t *message)
{
    if (queue_length == SLOTS) {
        tell_done(message[1], QUEUE_FULL, 0);
        return;
    }
    slot *frame = queued(queue_length++);
    frame->id = message[1];
    frame->destination = get16(message + 2);
    frame->length = message[4];
    memcpy(frame->payload, message + SEND_HEAD_BYTES, frame->length);
}

static bool is_well_formed(const uint8_t *message, size_t length)
{
    switch (message[0]) {
    case HELLO:
        return length >= HELLO_BYTES;
    case CONFIGURE:
        return length >= CONFIGURE_BYTES;
    case SEND:
        return length > SEND_HEAD_BYTES && message[4] > 0 && message[4] <= MAC_MAX_PAYLOAD_BYTES
               && message[4] <= length - SEND_HEAD_BYTES;
    case POLL:
        return length >= POLL_BYTES;
    default:
        return false;
    }
}

static void obey(const uint8_t *message)
{
    /* A host that only says hello cannot hear us, and must find us back at the boot rate. */
    if (message[0] != HELLO)
        host_heard_us = board_now_us();
    if (message[0] == CONFIGURE)
        configure(message);
    else if (message[0] == HELLO || !configured)
        tell_info();
    else if (message[0] == SEND)
        enqueue(message);
    else
        tell_status(message[1]);
}

/* The serve_ functions return whether there may be more to do at once. */
static bool serve_host(void)
{
    uint8_t bytes[READ_BYTES];
    size_t count = board_serial_read(bytes, sizeof bytes);
    for (size_t i = 0; i < count; i++) {
        int length = deframe(&from_host, bytes[i]);
        if (length > 0 && is_well_formed(from_host.message, (size_t)length))
            obey(from_host.message);
        else if (length != DEFRAME_NOTHING)
            counters[SERIAL_ERRORS]++;
    }
    return count > 0;
}

static void pass_on(const uint8_t *frame, size_t length, int8_t rssi_dbm)
{
    uint16_t source;
    mac_kind kind = mac_receive(&radio, frame, length, &source);
    if (kind == MAC_DUPLICATE)
        counters[DUPLICATES]++;
    if (kind != MAC_DATA)
        return;
    uint8_t message[RECEIVED_HEAD_BYTES + MAC_MAX_PAYLOAD_BYTES];
    message[0] = RECEIVED;
    put16(message + 1, source);
    message[3] = (uint8_t)rssi_dbm;
    message[4] = (uint8_t)(length - MAC_HEADER_BYTES);
    memcpy(message + RECEIVED_HEAD_BYTES, frame + MAC_HEADER_BYTES, length - MAC_HEADER_BYTES);
    counters[FRAMES_RECEIVED]++;
    tell_host(message, RECEIVED_HEAD_BYTES + length - MAC_HEADER_BYTES);
}

static bool serve_receiver(void)
{
    /* Enough to empty a radio's buffer, so that an ACK behind other frames is seen before its wait ends. */
    for (int i = 0; i < 24; i++) {
        uint8_t frame[RADIO_MAX_BYTES];
        int8_t rssi_dbm;
        int length = board_radio_receive(frame, &rssi_dbm);
        if (length == RADIO_NOTHING)
            return false;
        if (length == RADIO_DAMAGED)
            counters[AIR_ERRORS]++;
        else
            pass_on(frame, (size_t)length, rssi_dbm);
    }
    return true;
}

static void serve_transmitter(void)
{
    static const counter OUTCOMES[] = {
        [MAC_SENT] = SENT,
        [MAC_NO_ACK] = NO_ACK,
        [MAC_CHANNEL_BUSY] = CHANNEL_BUSY,
        [MAC_RADIO_FAULT] = RADIO_FAULTS,
    };
    mac_result result = mac_step(&radio);
    if (result != MAC_PENDING) {
        if (radio.attempts > 1)
            counters[RETRIES] += radio.attempts - 1u;
        tell_done(queued(0)->id, OUTCOMES[result], radio.attempts);
        queue_first = (queue_first + 1) % SLOTS;
        queue_length--;
    }
    if (radio.phase == MAC_IDLE && queue_length > 0)
        mac_send(&radio, queued(0)->destination, queued(0)->payload, queued(0)->length);
}

void bridge_start(void) { tell_info(); }

uint32_t bridge_step(void)
{
    bool more = serve_host();
    if (configured && board_now_us() - host_heard_us > HOST_SILENCE_US) {
        /* Stop acknowledging frames that nobody reads, and be where the next host will look. */
        configured = false;
        next_baud = BOOT_BAUD;
        board_radio_stop();
    }
    uint32_t sleep_us = MAX_SLEEP_US;
    if (configured) {
        more |= serve_receiver();
        serve_transmitter();
        if (radio.phase != MAC_IDLE)
            sleep_us = mac_remaining_us(&radio);
    }
    if (next_baud != 0 && board_serial_set_baud(next_baud))
        next_baud = 0;
    if (next_baud != 0 && sleep_us > BAUD_RETRY_US)
        sleep_us = BAUD_RETRY_US;
    return more ? 0 : sleep_us;
}
