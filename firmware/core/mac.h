/* IEEE 802.15.4 with short addresses: unslotted CSMA-CA, retries and a duplicate filter. */
#ifndef GOTL_MAC_H
#define GOTL_MAC_H

#include "board.h"

#define MAC_HEADER_BYTES 9
#define MAC_MAX_PAYLOAD_BYTES (RADIO_MAX_BYTES - MAC_HEADER_BYTES)
#define MAC_MAX_ADDRESS 0xFFFD
#define MAC_BROADCAST 0xFFFF
#define MAC_MAX_RETRIES 3
#define MAC_RECENT_FRAMES 32

typedef enum { MAC_PENDING, MAC_SENT, MAC_NO_ACK, MAC_CHANNEL_BUSY, MAC_RADIO_FAULT } mac_result;

/* What a frame from the radio turned out to be. */
typedef enum { MAC_DATA, MAC_DUPLICATE, MAC_ACK, MAC_FOREIGN } mac_kind;

typedef struct {
    uint32_t at_us;
    uint16_t source;
    uint8_t sequence;
    bool valid;
} mac_recent;

typedef struct {
    radio_settings settings;
    enum { MAC_IDLE, MAC_BACKOFF, MAC_ON_AIR, MAC_AWAIT_ACK } phase;
    uint32_t wait_from_us;
    uint32_t wait_us; /* when idle, the gap that must follow the last frame */
    uint32_t random;
    uint8_t retries;
    uint8_t sequence;
    uint8_t backoffs;
    uint8_t attempts; /* transmissions of the current frame, or of the last one */
    bool acknowledged;
    size_t length;
    uint8_t frame[RADIO_MAX_BYTES];
    size_t next_recent;
    mac_recent recent[MAC_RECENT_FRAMES];
} mac;

/* Starts the radio and forgets any frame in progress. Without retries, frames ask for no ACK. */
void mac_start(mac *m, const radio_settings *settings, uint8_t retries);

/* Only when idle. mac_step then returns MAC_PENDING until it returns the frame's result, once. */
void mac_send(mac *m, uint16_t destination, const uint8_t *payload, size_t length);
mac_result mac_step(mac *m);

/* How long mac_step has nothing to do, unless the radio has news. */
uint32_t mac_remaining_us(const mac *m);

/* The payload of MAC_DATA follows its MAC_HEADER_BYTES. */
mac_kind mac_receive(mac *m, const uint8_t *frame, size_t length, uint16_t *source);

#endif
