/* The CC2538's 2.4 GHz radio. It filters by address, checks checksums and acknowledges by itself. */
#include "board.h"
#include "cc2538.h"

#define RADIO_GATE(mode) REG(0x400D20A8u + 4 * (mode))
#define IVCTRL REG(0x400D6004u)
#define PAN_ID(byte) REG(0x400885C8u + 4 * (byte))
#define SHORT_ADDRESS(byte) REG(0x400885D0u + 4 * (byte))
#define SRCMATCH REG(0x40088608u)
#define FRMCTRL0 REG(0x40088624u)
#define RXENABLE REG(0x4008862Cu)
#define FREQCTRL REG(0x4008863Cu)
#define TXPOWER REG(0x40088640u)
#define FSMSTAT1 REG(0x4008864Cu)
#define FIFOPCTRL REG(0x40088650u)
#define CCACTRL0 REG(0x40088658u)
#define RSSISTAT REG(0x40088664u)
#define RFIRQM0 REG(0x4008868Cu)
#define RFIRQM1 REG(0x40088690u)
#define RFRND REG(0x4008869Cu)
#define FSCAL1 REG(0x400886B8u)
#define AGCCTRL1 REG(0x400886C8u)
#define TXFILTCFG REG(0x400887E8u)
#define RFDATA REG(0x40088828u)
#define RFIRQF1 REG(0x40088830u)
#define RFIRQF0 REG(0x40088834u)
#define RFST REG(0x40088838u)

enum { RX_ON = 0xE3, TX_ON = 0xE9, FLUSH_RX = 0xED, FLUSH_TX = 0xEE, RADIO_OFF = 0xEF };
enum { FIFO = 0x80, FIFOP = 0x40, SFD = 0x20, CLEAR = 0x10, TX_ACTIVE = 0x02 };
enum { FIFOP_INTERRUPT = 0x04, TX_DONE_INTERRUPT = 0x02 };
enum { AUTO_CRC_AND_ACK = 0x60, BUSY_ABOVE_MINUS_81_DBM = 0xF8, RSSI_VALID = 0x01, CHECKSUM_GOOD = 0x80 };
enum { CHECKSUM_BYTES = 2, MIN_PSDU_BYTES = 5, MAX_PSDU_BYTES = 127, RSSI_OFFSET_DB = 73 };
enum { RF_SWITCH_PIN = 1 << 2 };
enum { SETTLE_LIMIT_US = 700 }; /* an automatic ACK takes 544, and a valid RSSI 320 */

static volatile bool transmitted;

void radio_handler(void)
{
    RFIRQF0 = 0;
    if (RFIRQF1 & TX_DONE_INTERRUPT) {
        RFIRQF1 = 0;
        transmitted = true;
    }
    work_arrived = true;
}

/* Twice, as other drivers for this chip do. */
static void flush(uint32_t strobe)
{
    RFST = strobe;
    RFST = strobe;
}

/* The strongest setting that does not exceed the request. */
static uint8_t power_setting(int8_t power_dbm)
{
    static const struct {
        int8_t dbm;
        uint8_t setting;
    } LEVELS[] = {
        {7, 0xFF}, {5, 0xED}, {3, 0xD5}, {1, 0xC5}, {0, 0xB6}, {-3, 0xA1}, {-7, 0x88}, {-11, 0x62}, {-15, 0x42},
    };
    for (size_t i = 0; i < sizeof LEVELS / sizeof *LEVELS; i++)
        if (LEVELS[i].dbm <= power_dbm)
            return LEVELS[i].setting;
    return 0x00; /* -24 dBm */
}

void radio_init(void)
{
    /* On the RE-Mote, PD2 low connects the antenna to this radio and not to the sub-GHz one. */
    GPIO_AFSEL(GPIO_D) &= ~(uint32_t)RF_SWITCH_PIN;
    GPIO_DIR(GPIO_D) |= RF_SWITCH_PIN;
    GPIO_DATA(GPIO_D, RF_SWITCH_PIN) = 0;

    for (uint32_t mode = 0; mode < 3; mode++)
        RADIO_GATE(mode) = 1;
    if (!await_bits(&RADIO_GATE(0), 1, 1, SETTLE_LIMIT_US))
        reboot();

    /* Recommended in place of the reset values. */
    TXFILTCFG = 0x09;
    AGCCTRL1 = 0x15;
    IVCTRL = 0x0B;
    FSCAL1 = 0x01;

    CCACTRL0 = BUSY_ABOVE_MINUS_81_DBM;
    FRMCTRL0 = AUTO_CRC_AND_ACK;
    SRCMATCH = 0;
    FIFOPCTRL = MAX_PSDU_BYTES; /* so FIFOP means a whole frame */
    RFIRQM0 = FIFOP_INTERRUPT;
    RFIRQM1 = TX_DONE_INTERRUPT;
    enable_irq(RADIO_IRQ);
}

void board_radio_stop(void)
{
    if (RXENABLE != 0)
        RFST = RADIO_OFF;
    flush(FLUSH_RX);
}

void board_radio_start(const radio_settings *settings)
{
    board_radio_stop();
    FREQCTRL = 11 + 5 * (settings->channel - 11u);
    TXPOWER = power_setting(settings->power_dbm);
    for (uint32_t byte = 0; byte < 2; byte++) {
        PAN_ID(byte) = (uint8_t)(settings->pan >> 8 * byte);
        SHORT_ADDRESS(byte) = (uint8_t)(settings->address >> 8 * byte);
    }
    RFST = RX_ON;
}

uint32_t board_radio_noise(void)
{
    uint32_t noise = 0;
    if (await_bits(&RSSISTAT, RSSI_VALID, RSSI_VALID, SETTLE_LIMIT_US))
        for (int i = 0; i < 16; i++)
            noise = noise << 2 | (RFRND & 3);
    return noise;
}

bool board_radio_transmit(const uint8_t *frame, size_t length)
{
    if (!await_bits(&FSMSTAT1, TX_ACTIVE, 0, SETTLE_LIMIT_US)) /* an automatic ACK may be going out */
        return false;
    flush(FLUSH_TX);
    RFDATA = length + CHECKSUM_BYTES;
    for (size_t i = 0; i < length; i++)
        RFDATA = frame[i];
    if (!await_bits(&RSSISTAT, RSSI_VALID, RSSI_VALID, SETTLE_LIMIT_US))
        return false;

    interrupts_off(); /* nothing may come between the assessment and the strobe */
    bool clear = (FSMSTAT1 & (CLEAR | SFD | TX_ACTIVE)) == CLEAR;
    if (clear) {
        RFIRQF1 = 0;
        transmitted = false;
        RFST = TX_ON;
    }
    interrupts_on();
    return clear;
}

bool board_radio_transmitted(void) { return transmitted; }

int board_radio_receive(uint8_t frame[RADIO_MAX_BYTES], int8_t *rssi_dbm)
{
    uint32_t status = FSMSTAT1;
    if (!(status & FIFOP))
        return RADIO_NOTHING;
    /* FIFOP without FIFO is an overflow, after which the radio hears nothing until it is flushed. */
    int length = status & FIFO ? (uint8_t)RFDATA : 0;
    if (length < MIN_PSDU_BYTES || length > MAX_PSDU_BYTES) {
        flush(FLUSH_RX);
        return RADIO_DAMAGED;
    }
    length -= CHECKSUM_BYTES;
    for (int i = 0; i < length; i++)
        frame[i] = (uint8_t)RFDATA;
    int dbm = (int8_t)RFDATA - RSSI_OFFSET_DB;
    *rssi_dbm = (int8_t)(dbm < INT8_MIN ? INT8_MIN : dbm);
    return RFDATA & CHECKSUM_GOOD ? length : RADIO_DAMAGED;
}
