/* What the files of the CC2538 board share. Each keeps its own peripheral's registers. */
#ifndef GOTL_CC2538_H
#define GOTL_CC2538_H

#include <stdbool.h>
#include <stdint.h>

#define REG(address) (*(volatile uint32_t *)(address))
#define CLOCK_HZ 32000000u

#define GPIO_A 0x400D9000u
#define GPIO_D 0x400DC000u
#define GPIO_DATA(port, pins) REG((port) + ((pins) << 2))
#define GPIO_DIR(port) REG((port) + 0x400)
#define GPIO_AFSEL(port) REG((port) + 0x420)

#define UART0_IRQ 5u
#define RADIO_IRQ 141u

/* Set by interrupts, so that one which comes just before the sleep cancels it. */
extern volatile bool work_arrived;

static inline void interrupts_off(void) { __asm__ volatile("cpsid i" ::: "memory"); }
static inline void interrupts_on(void) { __asm__ volatile("cpsie i" ::: "memory"); }
static inline void enable_irq(uint32_t irq) { REG(0xE000E100u + 4 * (irq / 32)) = 1u << irq % 32; }

/* Whether the masked register came to equal `wanted` within the limit. */
bool await_bits(const volatile uint32_t *reg, uint32_t mask, uint32_t wanted, uint32_t limit_us);

_Noreturn void run(void);
_Noreturn void reboot(void);
void uart_init(void);
void radio_init(void);
void systick_handler(void);
void uart_handler(void);
void radio_handler(void);

#endif
