#include "framing.h"

enum { FLAG = 0x7E, ESCAPE = 0x7D, ESCAPE_XOR = 0x20, GOOD_RESIDUE = 0x1D0F };

/* Polynomial 0x1021, a byte at a time without a table. */
static uint16_t crc16(const uint8_t *bytes, size_t length)
{
    uint32_t crc = 0xFFFF;
    for (size_t i = 0; i < length; i++) {
        uint32_t x = (crc >> 8) ^ bytes[i];
        x ^= x >> 4;
        crc = ((crc << 8) ^ (x << 12) ^ (x << 5) ^ x) & 0xFFFF;
    }
    return (uint16_t)crc;
}

static uint8_t *stuff(uint8_t *out, uint8_t byte)
{
    if (byte == FLAG || byte == ESCAPE) {
        *out++ = ESCAPE;
        byte ^= ESCAPE_XOR;
    }
    *out++ = byte;
    return out;
}

size_t enframe(const uint8_t *message, size_t length, uint8_t wire[MAX_WIRE_BYTES])
{
    uint16_t crc = (uint16_t)~crc16(message, length);
    uint8_t *out = wire;
    *out++ = FLAG;
    for (size_t i = 0; i < length; i++)
        out = stuff(out, message[i]);
    out = stuff(out, (uint8_t)(crc >> 8));
    out = stuff(out, (uint8_t)crc);
    *out++ = FLAG;
    return (size_t)(out - wire);
}

static int end_run(deframer *state)
{
    size_t length = state->length;
    bool damaged = state->damaged || state->escaped;
    state->length = 0;
    state->damaged = state->escaped = false;
    if (length == 0 && !damaged)
        return DEFRAME_NOTHING;
    if (damaged || length <= CRC_BYTES || crc16(state->message, length) != GOOD_RESIDUE)
        return DEFRAME_DAMAGED;
    return (int)(length - CRC_BYTES);
}

int deframe(deframer *state, uint8_t byte)
{
    if (byte == FLAG)
        return end_run(state);
    if (state->escaped) {
        state->escaped = false;
        byte ^= ESCAPE_XOR;
        state->damaged |= byte != FLAG && byte != ESCAPE;
    } else if (byte == ESCAPE) {
        state->escaped = true;
        return DEFRAME_NOTHING;
    }
    if (state->length < sizeof state->message)
        state->message[state->length++] = byte;
    else
        state->damaged = true;
    return DEFRAME_NOTHING;
}
