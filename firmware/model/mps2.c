/* Start-up for QEMU's mps2-an385. The C library does the rest, and reaches the host by semihosting. */

#include <stdlib.h>

extern void _start(void);

static void fault(void) { _Exit(70); }

__attribute__((section(".vectors"), used)) static const struct {
    unsigned stack_top;
    void (*handlers[3])(void);
} vectors = {0x20400000, {_start, fault, fault}};
