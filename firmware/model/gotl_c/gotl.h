/* One loop's sender for a sensor without a gateway: which samples to send, and when to ask for an ACK.
 *
 * Compile gotl.c (C99). It uses no heap, no library and no global state. Calls on one loop must not
 * overlap, so hand events over from interrupts instead of calling from them. example.c shows the order.
 *
 * `now_us` is a microsecond clock that never goes back. It may wrap, if calls come at least once an hour.
 */
#ifndef GOTL_H
#define GOTL_H

#include <stdbool.h>
#include <stdint.h>

#include "gotl_config.h"

enum { GOTL_NOT_FINITE = 255 }; /* a reason, beside those in gotl_config.h: the sample was ignored */

typedef struct {
    bool admit;
    uint8_t reason;
} gotl_verdict;

typedef struct {
    uint8_t kind; /* GOTL_SAMPLE and GOTL_REPEAT carry the newest sample, GOTL_KEEPALIVE carries none */
    bool ask_ack;
    uint16_t seq;
} gotl_frame;

typedef struct {
    float x, previous, before_previous, sent, earlier_sent;
    float reference, level, centre, spread, scale, mean_move, trusted;
    uint8_t age, false_rests;
    int8_t moves, scale_run, side_run;
} gotl_component;

typedef struct {
    /* Private. Small fields come first, where the short instructions of a Cortex-M reach them. */
    bool waiting, waiting_ask, unsent, last_lost, has_sent, needs_probe, owed, parked;
    bool radio_busy, unanswered, has_reference, sent_confirmed;
    uint8_t sent_history, judged, judged_at_first;
    uint16_t next_seq;

    /* Settings. gotl_init gives them the daemon's defaults; change them before the first sample. */
    bool monitor;          /* the goal is a faithful copy of the signal, not a plant at its set point */
    bool hold;             /* keep a sample back while the radio is busy; needs calls to gotl_on_done */
    bool may_stretch;      /* a slow loop's heartbeat follows its period, up to 3 * heartbeat_us */
    uint32_t heartbeat_us; /* up to five minutes */
    uint32_t max_silence;  /* in samples */
    float max_rate_hz;

    /* Private. Counts of time, samples and frames since an event stop growing, so none of them wraps. */
    uint32_t now_us, unpaid_us, since[14];
    float period_ms, loss, recent_loss, answered_loss, srtt_ms, rtt_deviation_ms, least_rtt_ms, least_service_ms;
    float excess, contention, lag, admitted_share, recent_share, radio_tokens, sample_debt_ms, frame_debt_ms;
    gotl_component parts[GOTL_COMPONENTS];

    /* Settings: a sample outside these limits is admitted whatever the model says. */
    float low[GOTL_COMPONENTS], high[GOTL_COMPONENTS];

#if GOTL_OBSERVATION == GOTL_RANKED
    /* Private: what the far end does with a sample. */
    float pull;
    struct gotl_sums {
        float cross, square;
    } response[GOTL_AGES];
#endif

    /* Private: recent frames, newest first. */
    struct gotl_sent {
        uint8_t flags, blamed_at;
        uint16_t sent_us[2]; /* in halves, so that a record takes six bytes */
#if GOTL_KEEPS_HISTORY
        uint8_t age_steps;
        float rtt_ms;
#endif
    } frames[GOTL_FRAMES];
} gotl_loop;

void gotl_init(gotl_loop *loop, uint32_t now_us);

/* Take a sample of GOTL_COMPONENTS values. `reference` is its set point; a null pointer keeps the last
 * one, and a loop that never gets one estimates it. */
gotl_verdict gotl_sample(gotl_loop *loop, const float *x, const float *reference, uint32_t now_us);

/* The frame to send now, or GOTL_NO_FRAME. Call it after every other call, and when gotl_wait_us is over. */
gotl_frame gotl_next_frame(gotl_loop *loop, uint32_t now_us);

/* How long after the last call gotl_next_frame is due. It may then find that it has nothing to send. */
uint32_t gotl_wait_us(const gotl_loop *loop);

/* The ACK of frame `seq`. Bit i of `bitmap` says that frame seq - 1 - i arrived. */
void gotl_on_ack(gotl_loop *loop, uint16_t seq, uint32_t bitmap, uint32_t now_us);

/* The radio has finished with the last frame that it was given; `on_air` is false if it gave up. */
void gotl_on_done(gotl_loop *loop, bool on_air, uint32_t now_us);

/* The receiver may have restarted, so the newest sample is due again, as soon as `max_rate_hz` allows. */
void gotl_on_new_peer(gotl_loop *loop);

#endif
