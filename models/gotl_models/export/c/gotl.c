/* From a sample to the frames that go out, past the guard: gotl_protocol.admission.loop and gotl_protocol.admission.guard. */

#include "gotl.h"

#include "gotl_math.h"
#include "gotl_model.h"

/* Indices of `since`: microseconds, samples and frames since an event. */
enum { US_FRAME, US_SENT, US_ASK, US_DONE, US_SAMPLE, STEPS_ADMITTED, STEPS_SENT, STEPS_EARLIER_SENT,
       STEPS_START, FRAMES_ASK, FRAMES_SENT, FRAMES_STRETCH, COUNTS };
enum { PLAIN, ANNOUNCING, STRETCHED }; /* the heartbeat */

#define LONG_AGO (1 << 30)
#define US(ms) ((uint32_t)((ms) * 1000))

SHARED void grow(gotl_loop *loop, int first, int end, uint32_t amount) {
    for (int i = first; i < end; i++) loop->since[i] = at_most(loop->since[i] + amount, LONG_AGO);
}

#include "gotl_signal.h"
#include "gotl_window.h"
#include "gotl_observation.h"
#include "gotl_network.h"

SHARED void set_clock(gotl_loop *loop, uint32_t now_us) {
    uint32_t passed_us = at_most(now_us - loop->now_us, LONG_AGO);
    grow(loop, US_FRAME, STEPS_ADMITTED, passed_us);
    loop->unfilled_us = at_most(loop->unfilled_us + passed_us, LONG_AGO);
    loop->now_us = now_us;
}

SHARED bool take_token(gotl_loop *loop) {
    float odds = (1 - loop->loss) / at_least(loop->loss, 1e-3f);
    float cap_hz = at_least(times_power(RATE_AT_HALF_LOSS_HZ, odds, 2), LEAST_RATE_HZ);
    float per_ms = cut(cap_hz, loop->max_rate_hz) / 1000;
    float filled = affine(to_ms(loop->unfilled_us), per_ms, loop->tokens);
    loop->tokens = cut(filled, affine(per_ms, BURST_MS, BURST_FRAMES));
    loop->unfilled_us = 0;
    if (smaller(loop->tokens, 1)) return false;
    loop->tokens -= 1;
    return true;
}

static uint32_t silence_allowed_us(const gotl_loop *loop) {
    return loop->heartbeat_us * (loop->stretch == STRETCHED ? HEARTBEAT_STRETCH : 1);
}

static bool is_overdue(const gotl_loop *loop) {
    /* A heartbeat would carry this sample before the next one comes, only staler. */
    float next_ms = to_ms(loop->since[US_FRAME]) + loop->period_ms;
    return loop->since[STEPS_ADMITTED] >= loop->max_silence || !smaller(next_ms, to_ms(silence_allowed_us(loop)));
}

static bool is_beyond_limits(const gotl_loop *loop) {
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        float x = loop->parts[i].x;
        if (is_positive(loop->low[i] - x) || is_positive(x - loop->high[i])) return true;
    }
    return false;
}

static void take_sample(gotl_loop *loop, const float *x, const float *reference) {
    grow(loop, STEPS_ADMITTED, FRAMES_ASK, 1);
    loop->sent_history = (uint8_t)(loop->sent_history << 1);
#if GOTL_OBSERVATION != GOTL_EXTENDED
    for (int i = 0; i < GOTL_FRAMES; i++)
        if (loop->frames[i].age_steps < UINT8_MAX) loop->frames[i].age_steps++;
#endif
    take_signal(loop, x, reference);
    expire(loop);
}

/* Ask the network, and put its answer past the guard. */
static gotl_verdict review(gotl_loop *loop) {
    word scratch[SCRATCH_WORDS];
    bool out_of_range = smaller(TRAINED_RANGE, observe(loop, scratch));
    const word *q = forward(scratch);
    /* The paper's networks have two outputs, so every frame asks. */
    bool ask_ack = !is_positive(q[1].real - q[OUTPUTS - 1].real);
    bool admit = is_positive(q[ask_ack ? OUTPUTS - 1 : 1].real - q[0].real);

    if (loop->waiting) {
        loop->waiting_ask |= admit && ask_ack;
        return (gotl_verdict){true, GOTL_REPLACE};
    }
    loop->waiting_ask = ask_ack;
    uint8_t reason;
    if (is_beyond_limits(loop)) reason = GOTL_LIMITS;
    else if (out_of_range) reason = GOTL_OUT_OF_RANGE;
    else if (admit) reason = GOTL_POLICY;
    else if (is_overdue(loop)) reason = GOTL_MAX_SILENCE;
    else return (gotl_verdict){false, GOTL_POLICY};
    return take_token(loop) ? (gotl_verdict){true, reason} : (gotl_verdict){false, GOTL_MAX_RATE};
}

static void settle(gotl_loop *loop, bool admitted) {
    loop->waiting = admitted;
    loop->sent_history |= admitted;
    if (admitted) loop->since[STEPS_ADMITTED] = 0;
    follow(&loop->admitted_share, admitted, SHARE_GAIN);
    follow(&loop->recent_share, admitted, RECENT_SHARE_GAIN);
}

static void review_stretch(gotl_loop *loop) {
    bool slow = loop->since[STEPS_START] > STRETCH_AFTER_STEPS &&
                !smaller(5 * loop->period_ms, to_ms(loop->heartbeat_us));
    if (!(slow && loop->may_stretch) || smaller(loop->loss, STRETCH_UNTIL_LOSS)) {
        loop->stretch = PLAIN;
    } else if (loop->stretch == PLAIN && smaller(STRETCH_FROM_LOSS, loop->loss)) {
        loop->stretch = ANNOUNCING;
        loop->since[FRAMES_STRETCH] = 0;
    }
}

static bool ask_is_due(const gotl_loop *loop) {
    if (loop->since[FRAMES_ASK] >= ASK_EVERY_FRAMES) return true;
    bool unanswered = is_missing(&loop->frames[loop->since[FRAMES_ASK] - 1]);
    return loop->since[US_ASK] >= (unanswered ? US(ASK_AGAIN_MS) : US(ASK_EVERY_MS));
}

static gotl_frame plan_frame(gotl_loop *loop) {
    expire(loop);
    review_stretch(loop);
    gotl_frame frame = {GOTL_KEEPALIVE, ask_is_due(loop), loop->next_seq};
    if (loop->waiting) {
        frame.kind = GOTL_SAMPLE;
        frame.ask_ack |= loop->waiting_ask;
    } else if (loop->since[STEPS_SENT] > 0 || !loop->sent_confirmed) {
        frame.kind = GOTL_REPEAT;
        frame.ask_ack = true;
        take_token(loop);
    }
    return frame;
}

static void record_frame(gotl_loop *loop, gotl_frame frame) {
    bool has_sample = frame.kind != GOTL_KEEPALIVE;
    loop->waiting = false;
    loop->radio_busy = has_sample && loop->hold;
    loop->since[US_FRAME] = 0;
    if (has_sample) {
        if (loop->since[STEPS_SENT] > 0) loop->sent_confirmed = false, loop->since[FRAMES_SENT] = 0;
        loop->since[STEPS_EARLIER_SENT] = loop->since[STEPS_SENT];
        loop->since[US_SENT] = loop->since[STEPS_SENT] = 0;
        for (int i = 0; i < GOTL_COMPONENTS; i++) {
            loop->parts[i].earlier_sent = loop->parts[i].sent;
            loop->parts[i].sent = loop->parts[i].x;
        }
    }
    open_frame(loop, has_sample, frame.ask_ack);
}

static bool is_finite(const float *values) {
    for (int i = 0; i < GOTL_COMPONENTS; i++)
        if (bits_of(size_of(values[i])) >= INFINITE_BITS) return false;
    return true;
}

void gotl_init(gotl_loop *loop, uint32_t now_us) {
    /* Volatile, or the compiler would call memset. */
    for (uint32_t i = 0; i < sizeof *loop; i++) ((volatile uint8_t *)loop)[i] = 0;
    loop->may_stretch = loop->sent_confirmed = true;
    loop->heartbeat_us = US(DEFAULT_HEARTBEAT_MS);
    loop->max_silence = DEFAULT_MAX_SILENCE;
    loop->max_rate_hz = loop->least_service_ms = from_bits(INFINITE_BITS);
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        loop->high[i] = from_bits(INFINITE_BITS);
        loop->low[i] = -loop->high[i];
    }
    loop->now_us = now_us;
    grow(loop, US_FRAME, STEPS_SENT, LONG_AGO);
    loop->since[FRAMES_ASK] = loop->unfilled_us = LONG_AGO;
    loop->tokens = BURST_FRAMES;
    loop->timeout_us = US(FIRST_TIMEOUT_MS);
    for (int i = 0; i < GOTL_FRAMES; i++) loop->frames[i].flags = ARRIVED | ANSWERED | SETTLED;
}

gotl_verdict gotl_sample(gotl_loop *loop, const float *x, const float *reference, uint32_t now_us) {
    set_clock(loop, now_us);
    if (!is_finite(x) || (reference && !is_finite(reference))) return (gotl_verdict){false, GOTL_NOT_FINITE};
    take_sample(loop, x, reference);
    gotl_verdict verdict = review(loop);
    settle(loop, verdict.admit);
    return verdict;
}

uint32_t gotl_wait_us(const gotl_loop *loop) {
    uint32_t due_us = loop->waiting ? 0 : silence_allowed_us(loop);
    if (loop->radio_busy && due_us < US(DONE_TIMEOUT_MS)) due_us = US(DONE_TIMEOUT_MS);
    return due_us - at_most(loop->since[US_FRAME], due_us);
}

gotl_frame gotl_next_frame(gotl_loop *loop, uint32_t now_us) {
    set_clock(loop, now_us);
    if (gotl_wait_us(loop) > 0) return (gotl_frame){GOTL_NO_FRAME, false, 0};
    gotl_frame frame = plan_frame(loop);
    record_frame(loop, frame);
    return frame;
}

void gotl_on_ack(gotl_loop *loop, uint16_t seq, uint32_t bitmap, uint32_t now_us) {
    set_clock(loop, now_us);
    take_ack(loop, (uint16_t)(loop->next_seq - 1 - seq), bitmap);
}

void gotl_on_done(gotl_loop *loop, bool on_air, uint32_t now_us) {
    set_clock(loop, now_us);
    if (loop->radio_busy && !on_air) {
        mark_lost(loop, loop->frames, true);
    } else if (loop->radio_busy) {
        float service_ms = at_least(to_ms(loop->since[US_FRAME]), SHORTEST_SERVICE_MS);
        loop->least_service_ms = cut(service_ms, loop->least_service_ms * 1.002f);
        loop->excess = cut(service_ms / loop->least_service_ms - 1, 2);
        uint32_t rest_us = loop->since[US_DONE] - at_most(loop->since[US_FRAME], loop->since[US_DONE]);
        bool rested = smaller(2.5f * loop->least_service_ms, to_ms(rest_us));
        follow(rested ? &loop->contention : &loop->lag, loop->excess, SHARE_GAIN);
    }
    loop->radio_busy = false;
    loop->since[US_DONE] = 0;
}

void gotl_on_new_peer(gotl_loop *loop) {
    loop->sent_confirmed = loop->since[STEPS_SENT] == loop->since[STEPS_START]; /* nothing was sent */
    loop->stretch = PLAIN;
    loop->since[US_FRAME] = LONG_AGO;
    loop->radio_busy = false;
}
