/* The serial-to-radio bridge; docs/reference/protocol.md has its protocol. */
#ifndef GOTL_BRIDGE_H
#define GOTL_BRIDGE_H

#include <stdint.h>

#define BOOT_BAUD 115200u

/* Call once, with the serial port at BOOT_BAUD and the radio off. */
void bridge_start(void);

/* Does a bounded amount of work. Returns how many microseconds the board may sleep, at most 100000,
 * unless a byte or a frame arrives or a transmission ends. */
uint32_t bridge_step(void);

#endif
