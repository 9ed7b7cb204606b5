/* Counts instructions and stack on the emulated board. On a host both read zero. */

#include <stdint.h>

#ifdef __ARM_ARCH_7M__

#define SYSTICK ((volatile uint32_t *)0xE000E010)
#define SYSTICK_MASK 0xFFFFFFu
#define PAINT 0xA5C3E187u
#define PAINTED_WORDS 4096

static inline void meter_start(void) { SYSTICK[1] = SYSTICK_MASK, SYSTICK[0] = 5; }
static inline uint32_t meter_now(void) { return SYSTICK[2]; }

/* With `-icount shift=6` an instruction takes 64 ns, and SysTick counts down every 40 ns. */
static inline uint32_t instructions_since(uint32_t then) { return ((then - meter_now()) & SYSTICK_MASK) * 5 / 8; }

/* These must run in their caller's frame. */
#define IN_CALLER static inline __attribute__((always_inline))

IN_CALLER volatile uint32_t *stack_pointer(void) {
    volatile uint32_t *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    return top;
}

IN_CALLER void paint_stack(void) {
    for (int i = 1; i <= PAINTED_WORDS; i++) stack_pointer()[-i] = PAINT;
}

IN_CALLER uint32_t stack_used(void) {
    int words = PAINTED_WORDS;
    while (words > 0 && stack_pointer()[-words] == PAINT) words--;
    return 4 * (uint32_t)words;
}

#else

#define meter_start()
#define paint_stack()
#define meter_now() 0
#define instructions_since(then) (then)
#define stack_used() 0

#endif
