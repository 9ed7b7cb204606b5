/* Messages on the serial line: a flag on each side, byte stuffing and a CRC-16/GENIBUS. */
#ifndef GOTL_FRAMING_H
#define GOTL_FRAMING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_MESSAGE_BYTES 128
#define CRC_BYTES 2
#define MAX_WIRE_BYTES (2 * (MAX_MESSAGE_BYTES + CRC_BYTES) + 2)
#define DEFRAME_NOTHING 0
#define DEFRAME_DAMAGED (-1)

/* Starts as all zeros. */
typedef struct {
    size_t length;
    bool escaped;
    bool damaged;
    uint8_t message[MAX_MESSAGE_BYTES + CRC_BYTES];
} deframer;

/* Returns how many bytes of `wire` to write. */
size_t enframe(const uint8_t *message, size_t length, uint8_t wire[MAX_WIRE_BYTES]);

/* Returns the length of the message that `byte` completes, DEFRAME_NOTHING or DEFRAME_DAMAGED.
 * The message is in `state->message` until the next call. */
int deframe(deframer *state, uint8_t byte);

#endif
