#include "mac.h"

#include <string.h>

#include "bytes.h"

/* The standard's defaults at 2.4 GHz. */
enum {
    UNIT_BACKOFF_US = 320,
    CCA_US = 128,
    ACK_WAIT_US = 864,
    SHORT_GAP_US = 192,
    LONG_GAP_US = 640,
    MAX_SHORT_FRAME_BYTES = 18,
    CHECKSUM_BYTES = 2,
    MIN_EXPONENT = 3,
    MAX_EXPONENT = 5,
    MAX_BACKOFFS = 4,
};

enum {
    ON_AIR_LIMIT_US = 6000, /* the longest frame takes 4448 with its turnaround */
    /* Longer than three retries can take, and too short for a sequence number to come round. */
    DUPLICATE_WINDOW_US = 150000,
};

enum { CONTROL_DATA = 0x8841, CONTROL_ACK_REQUEST = 0x0020, TYPE_MASK = 0x07, TYPE_ACK = 0x02, ACK_BYTES = 3 };
enum { AT_SEQUENCE = 2, AT_PAN = 3, AT_DESTINATION = 5, AT_SOURCE = 7 };

/* A counter through a mixing function: any seed will do, and near seeds give unrelated draws. */
static uint32_t draw(mac *m)
{
    uint32_t x = m->random += 0x9E3779B9u;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

static void wait_for(mac *m, uint32_t wait_us)
{
    m->wait_from_us = board_now_us();
    m->wait_us = wait_us;
}

uint32_t mac_remaining_us(const mac *m)
{
    uint32_t waited_us = board_now_us() - m->wait_from_us;
    return waited_us < m->wait_us ? m->wait_us - waited_us : 0;
}

/* The radio judges the channel by the last CCA_US, so the assessment is part of the wait. */
static void back_off(mac *m, uint32_t gap_us)
{
    unsigned exponent = MIN_EXPONENT + m->backoffs;
    if (exponent > MAX_EXPONENT)
        exponent = MAX_EXPONENT;
    m->phase = MAC_BACKOFF;
    wait_for(m, gap_us + draw(m) % (1u << exponent) * UNIT_BACKOFF_US + CCA_US);
}

static mac_result finish(mac *m, mac_result result)
{
    m->phase = MAC_IDLE;
    wait_for(m, m->length + CHECKSUM_BYTES > MAX_SHORT_FRAME_BYTES ? LONG_GAP_US : SHORT_GAP_US);
    return result;
}

void mac_start(mac *m, const radio_settings *settings, uint8_t retries)
{
    memset(m, 0, sizeof *m);
    m->settings = *settings;
    m->retries = retries;
    board_radio_start(settings);
    /* Nodes that sample in step must not back off in step, even if their noise is poor. */
    m->random = board_radio_noise() ^ (uint32_t)board_eui64() ^ (uint32_t)settings->address << 16;
    m->random ^= board_now_us();
    m->sequence = (uint8_t)draw(m);
}

void mac_send(mac *m, uint16_t destination, const uint8_t *payload, size_t length)
{
    bool wants_ack = m->retries > 0 && destination != MAC_BROADCAST;
    put16(m->frame, wants_ack ? CONTROL_DATA | CONTROL_ACK_REQUEST : CONTROL_DATA);
    m->frame[AT_SEQUENCE] = ++m->sequence;
    put16(m->frame + AT_PAN, m->settings.pan);
    put16(m->frame + AT_DESTINATION, destination);
    put16(m->frame + AT_SOURCE, m->settings.address);
    memcpy(m->frame + MAC_HEADER_BYTES, payload, length);
    m->length = MAC_HEADER_BYTES + length;
    m->backoffs = m->attempts = 0;
    m->acknowledged = false;
    back_off(m, mac_remaining_us(m));
}

static mac_result assess_channel(mac *m)
{
    if (board_radio_transmit(m->frame, m->length)) {
        m->attempts++;
        m->phase = MAC_ON_AIR;
        wait_for(m, ON_AIR_LIMIT_US);
    } else if (++m->backoffs > MAX_BACKOFFS) {
        return finish(m, MAC_CHANNEL_BUSY);
    } else {
        back_off(m, 0);
    }
    return MAC_PENDING;
}

mac_result mac_step(mac *m)
{
    if (m->phase == MAC_ON_AIR && board_radio_transmitted()) {
        if (!(m->frame[0] & CONTROL_ACK_REQUEST))
            return finish(m, MAC_SENT);
        m->phase = MAC_AWAIT_ACK;
        wait_for(m, ACK_WAIT_US);
    }
    if (m->phase == MAC_AWAIT_ACK && m->acknowledged)
        return finish(m, MAC_SENT);
    if (mac_remaining_us(m) > 0)
        return MAC_PENDING;

    switch (m->phase) {
    case MAC_BACKOFF:
        return assess_channel(m);
    case MAC_ON_AIR:
        board_radio_start(&m->settings);
        return finish(m, MAC_RADIO_FAULT);
    case MAC_AWAIT_ACK:
        if (m->attempts > m->retries)
            return finish(m, MAC_NO_ACK);
        m->backoffs = 0;
        back_off(m, 0);
        break;
    case MAC_IDLE:
        break;
    }
    return MAC_PENDING;
}

static bool is_duplicate(mac *m, uint16_t source, uint8_t sequence)
{
    uint32_t now_us = board_now_us();
    for (size_t i = 0; i < MAC_RECENT_FRAMES; i++) {
        mac_recent *seen = &m->recent[i];
        seen->valid &= now_us - seen->at_us < DUPLICATE_WINDOW_US;
        if (seen->valid && seen->source == source && seen->sequence == sequence)
            return true;
    }
    m->recent[m->next_recent] = (mac_recent){now_us, source, sequence, true};
    m->next_recent = (m->next_recent + 1) % MAC_RECENT_FRAMES;
    return false;
}

mac_kind mac_receive(mac *m, const uint8_t *frame, size_t length, uint16_t *source)
{
    if (length == ACK_BYTES && (frame[0] & TYPE_MASK) == TYPE_ACK) {
        /* The ACK may be read before the end of our transmission has been noticed. */
        if ((m->phase == MAC_ON_AIR || m->phase == MAC_AWAIT_ACK) && frame[AT_SEQUENCE] == m->sequence)
            m->acknowledged = true;
        return MAC_ACK;
    }
    if (length <= MAC_HEADER_BYTES || (get16(frame) & ~CONTROL_ACK_REQUEST) != CONTROL_DATA)
        return MAC_FOREIGN;
    uint16_t destination = get16(frame + AT_DESTINATION);
    bool for_us = destination == m->settings.address || destination == MAC_BROADCAST;
    if (!for_us || get16(frame + AT_PAN) != m->settings.pan)
        return MAC_FOREIGN;
    *source = get16(frame + AT_SOURCE);
    /* Only a frame that asks for an ACK is ever sent twice. */
    return frame[0] & CONTROL_ACK_REQUEST && is_duplicate(m, *source, frame[AT_SEQUENCE]) ? MAC_DUPLICATE : MAC_DATA;
}
