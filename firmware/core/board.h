/* What the bridge needs from a board. No function here may wait longer than a millisecond or so. */
#ifndef GOTL_BOARD_H
#define GOTL_BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RADIO_MAX_BYTES 125 /* an IEEE 802.15.4 frame without its checksum */
#define RADIO_NOTHING 0
#define RADIO_DAMAGED (-1)

typedef struct {
    uint16_t pan;
    uint16_t address;
    uint8_t channel;
    int8_t power_dbm;
} radio_settings;

uint64_t board_eui64(void);
uint8_t board_reset_cause(void); /* 0 power-on, 1 pin, 2 watchdog, 3 software */
uint32_t board_now_us(void);     /* wraps */

size_t board_serial_read(uint8_t *bytes, size_t capacity);
/* Bytes that board_serial_write can take now; at least 768 when the port is idle. */
size_t board_serial_room(void);
void board_serial_write(const uint8_t *bytes, size_t length);
/* False, with nothing changed, while bytes are still going out at the old rate. */
bool board_serial_set_baud(uint32_t baud);

/* Abandons any transmission and listens. The board acknowledges frames for its address by itself. */
void board_radio_start(const radio_settings *settings);
void board_radio_stop(void);
uint32_t board_radio_noise(void);
/* Begins to transmit if the channel is clear. The board adds the checksum. */
bool board_radio_transmit(const uint8_t *frame, size_t length);
bool board_radio_transmitted(void);
/* The length of the next frame, RADIO_NOTHING or RADIO_DAMAGED. */
int board_radio_receive(uint8_t frame[RADIO_MAX_BYTES], int8_t *rssi_dbm);

#endif
