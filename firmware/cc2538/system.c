/* Clocks, sleep, the watchdog and the main loop. */
#include "board.h"
#include "bridge.h"
#include "cc2538.h"

#define CLOCK_CTRL REG(0x400D2000u)
#define CLOCK_STA REG(0x400D2004u)
#define WDCTL REG(0x400D5000u)
#define SLEEP_TIMER(byte) REG(0x400D5040u + 4 * (byte))
#define SYSTICK_CTRL REG(0xE000E010u)
#define SYSTICK_RELOAD REG(0xE000E014u)
#define SYSTICK_VALUE REG(0xE000E018u)
#define FACTORY_EUI64(word) REG(0x00280028u + 4 * (word))

enum {
    CRYSTAL_32_MHZ = 0x01020000,
    RUNNING_ON_RC = 1 << 16,
    CRYSTAL_LIMIT_US = 100000,
    WATCHDOG_1_S = 0x08,
    SYSTICK_INTERRUPTING = 7,
    TI_PREFIX = 0x00124B,
};

volatile bool work_arrived;

uint64_t board_eui64(void)
{
    uint32_t low = FACTORY_EUI64(0), high = FACTORY_EUI64(1);
    /* Some chips left the factory with the two words swapped. */
    return low >> 8 == TI_PREFIX ? (uint64_t)low << 32 | high : (uint64_t)high << 32 | low;
}

uint8_t board_reset_cause(void) { return CLOCK_STA >> 22 & 3; }

/* From the 32768 Hz sleep timer, so in steps of 30.5 us. Not for interrupt handlers. */
uint32_t board_now_us(void)
{
    static uint64_t ticks;
    uint32_t count = 0;
    for (uint32_t byte = 0; byte < 4; byte++) /* the first read latches the rest */
        count |= (SLEEP_TIMER(byte) & 0xFF) << 8 * byte;
    ticks += count - (uint32_t)ticks;
    return (uint32_t)(ticks * 15625 >> 9);
}

bool await_bits(const volatile uint32_t *reg, uint32_t mask, uint32_t wanted, uint32_t limit_us)
{
    uint32_t from_us = board_now_us();
    while ((*reg & mask) != wanted)
        if (board_now_us() - from_us > limit_us)
            return false;
    return true;
}

void systick_handler(void)
{
    SYSTICK_CTRL = 0;
    work_arrived = true;
}

/* SysTick is a one-shot alarm. Only the core stops: the radio and the UART must go on listening. */
static void sleep_for(uint32_t sleep_us)
{
    SYSTICK_RELOAD = sleep_us * (CLOCK_HZ / 1000000);
    SYSTICK_VALUE = 0;
    SYSTICK_CTRL = SYSTICK_INTERRUPTING;
    interrupts_off();
    if (!work_arrived)
        __asm__ volatile("wfi"); /* a pending interrupt ends it even while masked */
    interrupts_on();
    SYSTICK_CTRL = 0;
}

void run(void)
{
    WDCTL = WATCHDOG_1_S;
    CLOCK_CTRL = CRYSTAL_32_MHZ;
    if (!await_bits(&CLOCK_STA, RUNNING_ON_RC, 0, CRYSTAL_LIMIT_US))
        reboot();
    uart_init();
    radio_init();
    interrupts_on();
    bridge_start();
    for (;;) {
        WDCTL = 0xA0;
        WDCTL = 0x50;
        work_arrived = false;
        uint32_t sleep_us = bridge_step();
        if (sleep_us > 0)
            sleep_for(sleep_us);
    }
}
