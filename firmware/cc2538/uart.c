/* UART0 on PA0 and PA1, wired to the RE-Mote's USB adapter, with a ring for each direction. */
#include "board.h"
#include "bridge.h"
#include "cc2538.h"

#define UART_GATE(mode) REG(0x400D2028u + 4 * (mode))
#define RX_INPUT REG(0x400D4100u)
#define PA1_FUNCTION REG(0x400D4004u)
#define PA1_PAD REG(0x400D4084u)
#define DR REG(0x4000C000u)
#define FR REG(0x4000C018u)
#define IBRD REG(0x4000C024u)
#define FBRD REG(0x4000C028u)
#define LCRH REG(0x4000C02Cu)
#define CTL REG(0x4000C030u)
#define IFLS REG(0x4000C034u)
#define IM REG(0x4000C038u)
#define ICR REG(0x4000C044u)
#define CC REG(0x4000CFC8u)

enum { BUSY = 0x08, RX_EMPTY = 0x10, TX_FULL = 0x20 };
enum { RX_INTERRUPTS = 0x50, TX_INTERRUPT = 0x20 };
enum { RX_AND_TX = 0x300, ENABLED = 0x001, FIFOS_8N1 = 0x70, PAD_OUTPUT = 0x08 };
enum { RING_BYTES = 1024 }; /* a power of two, so that the counts may wrap */

typedef struct {
    volatile uint32_t written, read;
    volatile uint8_t bytes[RING_BYTES];
} ring;

static ring incoming, outgoing;
static uint32_t current_baud;

static uint32_t used(const ring *r) { return r->written - r->read; }

static void put(ring *r, uint8_t byte)
{
    r->bytes[r->written % RING_BYTES] = byte;
    r->written++;
}

static uint8_t take(ring *r)
{
    uint8_t byte = r->bytes[r->read % RING_BYTES];
    r->read++;
    return byte;
}

/* Damaged and overrun bytes need no care here: their message fails its CRC and is counted. */
void uart_handler(void)
{
    ICR = RX_INTERRUPTS | TX_INTERRUPT;
    while (used(&incoming) < RING_BYTES && !(FR & RX_EMPTY)) {
        put(&incoming, (uint8_t)DR);
        work_arrived = true;
    }
    while (used(&outgoing) > 0 && !(FR & TX_FULL))
        DR = take(&outgoing);
    IM = (used(&incoming) < RING_BYTES ? RX_INTERRUPTS : 0u) | (used(&outgoing) > 0 ? TX_INTERRUPT : 0u);
}

/* The UART interrupts only when a FIFO crosses its level, so a change to a ring must prime it. */
static void prime(void)
{
    interrupts_off();
    uart_handler();
    interrupts_on();
}

size_t board_serial_read(uint8_t *bytes, size_t capacity)
{
    size_t count = 0;
    while (count < capacity && used(&incoming) > 0)
        bytes[count++] = take(&incoming);
    if (count > 0)
        prime();
    return count;
}

size_t board_serial_room(void) { return RING_BYTES - used(&outgoing); }

void board_serial_write(const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        put(&outgoing, bytes[i]);
    prime();
}

static void program_baud(uint32_t baud)
{
    uint32_t divisor = (4 * CLOCK_HZ + baud / 2) / baud; /* in 64ths */
    CTL = RX_AND_TX;
    IBRD = divisor >> 6;
    FBRD = divisor & 63;
    LCRH = FIFOS_8N1; /* this write latches the divisor */
    CTL = RX_AND_TX | ENABLED;
    current_baud = baud;
}

bool board_serial_set_baud(uint32_t baud)
{
    if (baud == current_baud)
        return true;
    if (used(&outgoing) > 0 || FR & BUSY)
        return false;
    program_baud(baud);
    return true;
}

void uart_init(void)
{
    for (uint32_t mode = 0; mode < 3; mode++)
        UART_GATE(mode) = 1;
    CC = 0;
    RX_INPUT = 0;
    PA1_FUNCTION = 0;
    PA1_PAD = PAD_OUTPUT;
    GPIO_AFSEL(GPIO_A) |= 0x03;
    IM = RX_INTERRUPTS;
    IFLS = 0;
    program_baud(BOOT_BAUD);
    enable_irq(UART0_IRQ);
}
