/* From the ROM to C: the configuration area, the vector table and memory. */
#include <string.h>

#include "cc2538.h"

#define EMUOVR REG(0x400D20B4u)
#define VTOR REG(0xE000ED08u)
#define AIRCR REG(0xE000ED0Cu)

extern char stack_top[], data_load[], data_start[], data_end[], bss_start[], bss_end[];

void reset_handler(void);

/* Any fault reboots; the host sees the boot notice and sets the radio up again. */
__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*exceptions[15])(void);
    void (*interrupts[RADIO_IRQ + 1])(void);
} VECTORS = {
    .stack = stack_top,
    .exceptions = {reset_handler, reboot, reboot, reboot, reboot, reboot, [14] = systick_handler},
    .interrupts = {[UART0_IRQ] = uart_handler, [RADIO_IRQ] = radio_handler},
};

/* The last 44 bytes of flash. A mistake here can leave a board that only JTAG can reflash. */
__attribute__((section(".boot_configuration"), used)) static const struct {
    uint32_t bootloader_backdoor;
    uint32_t image_invalid;
    const void *vectors;
    uint32_t unlocked[8]; /* a bit a flash page; the last is debug access */
} BOOT_CONFIGURATION = {
    .bootloader_backdoor = 0xF3FFFFFFu, /* enabled while PA3, the user button, is low */
    .image_invalid = 0,
    .vectors = &VECTORS,
    .unlocked = {~0u, ~0u, ~0u, ~0u, ~0u, ~0u, ~0u, ~0u},
};

void reset_handler(void)
{
    EMUOVR = 0xFF;
    VTOR = (uint32_t)&VECTORS;
    memcpy(data_start, data_load, (size_t)(data_end - data_start));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    run();
}

void reboot(void)
{
    AIRCR = 0x05FA0004u;
    for (;;)
        __asm__ volatile("wfi");
}
