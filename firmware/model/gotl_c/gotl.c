/* From a sample to the frames that go out, past the guard: gotl_protocol.admission.loop and .guard, and what
 * gotl_protocol.path.packer does for one loop on a contention radio.
 *
 * A constant that begins with the name of a module, such as LOOP_REST_MS, is that module's. */

#include "gotl.h"

#include "gotl_math.h"
#include "gotl_model.h"

/* Indices of `since`: microseconds, samples and frames since an event. FRAMES_SENT counts from the first frame
 * that carried the last sample sent, and FRAMES_CARRIED from the last. */
enum { US_FRAME, US_SENT, US_ASK, US_UNANSWERED, US_DONE, US_SAMPLE, US_SWEPT, US_FILLED, STEPS_SENT,
       STEPS_EARLIER_SENT, STEPS_START, FRAMES_ASK, FRAMES_SENT, FRAMES_CARRIED, COUNTS };

#define RANKS (GOTL_OBSERVATION == GOTL_RANKED)
#define LONG_AGO (1 << 30)
#define US(ms) ((uint32_t)((ms) * 1000))

SHARED uint32_t to_us(float ms) { return (uint32_t)(int32_t)cut(at_least(ms, 0) * 1000, LONG_AGO); }

/* How long until `passed_us` reaches `due_us`. */
SHARED uint32_t until(uint32_t passed_us, uint32_t due_us) { return due_us - at_most(passed_us, due_us); }

SHARED void grow(gotl_loop *loop, int first, int end, uint32_t amount) {
    for (int i = first; i < end; i++) loop->since[i] = at_most(loop->since[i] + amount, LONG_AGO);
}

/* The user's cap keeps its tokens as a debt of time, to which each one adds this much: none without a cap. */
SHARED float token_ms(const gotl_loop *loop) { return cut(1000 / loop->max_rate_hz, LONG_AGO); }

SHARED bool has_token(const gotl_loop *loop, bool urgent) {
    float most = GUARD_CAP_TOKENS + 0.5f;
    return !smaller(token_ms(loop) * (urgent ? most - 1 : most - 2), loop->sample_debt_ms);
}

SHARED void take_slot(gotl_loop *loop) {
    if (!loop->waiting) loop->sample_debt_ms += token_ms(loop);
    loop->waiting = loop->unsent = true;
}

/* Send the newest sample whatever it is worth, as soon as the user's cap allows. */
SHARED void resend(gotl_loop *loop) {
    loop->unsent = loop->owed = true;
    if (has_token(loop, false)) take_slot(loop);
    loop->parked |= !loop->waiting;
}

/* The last frame with a sample is lost. A next sample that comes soon will make up for it. */
static void repair(gotl_loop *loop) {
    loop->last_lost = true;
    if (RANKS && !loop->monitor && smaller(loop->period_ms, PATH_TICK_MS)) {
        loop->unsent = true;
        loop->owed = false;
        loop->parked |= !loop->waiting;
    } else {
        resend(loop);
    }
}

#include "gotl_signal.h"
#include "gotl_flight.h"
#include "gotl_path.h"
#include "gotl_observation.h"
#include "gotl_network.h"

SHARED void set_clock(gotl_loop *loop, uint32_t now_us) {
    uint32_t passed_us = at_most(now_us - loop->now_us, LONG_AGO);
    grow(loop, US_FRAME, STEPS_SENT, passed_us);
    loop->now_us = now_us;
    float passed_ms = to_ms(passed_us);
    reduce(&loop->sample_debt_ms, passed_ms);
    reduce(&loop->frame_debt_ms, passed_ms);
}

static bool is_beyond_limits(const gotl_loop *loop) {
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        float x = loop->parts[i].x;
        if (is_positive(loop->low[i] - x) || is_positive(x - loop->high[i])) return true;
    }
    return false;
}

/* Whether a component has left a value at which it rested, or has jumped far beyond its noise. */
static bool has_stepped(const gotl_loop *loop) {
    for (const gotl_component *part = loop->parts; part < loop->parts + GOTL_COMPONENTS; part++) {
        bool rested = !differ(part->previous, part->before_previous);
        float usual = rested ? part->mean_move : at_least(part->scale, part->mean_move);
        float least = usual * (rested ? GUARD_STEP_SCALES / 4 : GUARD_STEP_SCALES);
        if (differ(part->x, part->sent) && smaller(least, distance(part->x, part->previous))) return true;
    }
    return false;
}

/* Whether a component made a rare move with the sample before this one, and has not moved since. */
static bool has_stayed(const gotl_loop *loop) {
    for (const gotl_component *part = loop->parts; part < loop->parts + GOTL_COMPONENTS; part++) {
        float least = part->mean_move * (GUARD_STEP_SCALES / 4);
        if (!differ(part->x, part->previous) && smaller(least, distance(part->x, part->before_previous))) return true;
    }
    return false;
}

/* Whether the receiver would learn something from the newest sample, even if it has the last one sent. */
SHARED bool is_news(const gotl_loop *loop) {
    for (const gotl_component *part = loop->parts; part < loop->parts + GOTL_COMPONENTS; part++)
        if (differ(part->x, loop->has_sent ? part->sent : 0)) return true;
    return !loop->monitor;
}

static void take_sample(gotl_loop *loop, const float *x, const float *reference) {
    grow(loop, STEPS_SENT, FRAMES_ASK, 1);
    loop->sent_history = (uint8_t)(loop->sent_history << 1);
#if GOTL_KEEPS_HISTORY
    for (int i = 0; i < GOTL_FRAMES; i++)
        if (loop->frames[i].age_steps < UINT8_MAX) loop->frames[i].age_steps++;
#endif
    take_signal(loop, x, reference);
}

/* Ask the network, and put its answer past the guard. */
static gotl_verdict review(gotl_loop *loop) {
    bool news = is_news(loop), urgent = true, out_of_range = false;
    bool admit = loop->unsent = news || !loop->has_sent || loop->last_lost;
    uint8_t reason = RANKS && !admit ? GOTL_UNCHANGED : GOTL_POLICY;
    if (news || !RANKS) {
        word scratch[SCRATCH_WORDS];
        out_of_range = smaller(TRAINED_RANGE, observe(loop, scratch));
        const word *q = forward(scratch);
        /* The paper's networks have two outputs, so every frame asks. */
        bool ask_ack = !is_positive(q[1].real - q[OUTPUTS - 1].real);
        float worth = q[ask_ack ? OUTPUTS - 1 : 1].real - q[0].real;
        admit = bits_of(worth) >= !RANKS; /* a worth of zero just meets the price */
        loop->waiting_ask |= ask_ack;
    }
    if (loop->waiting) return (gotl_verdict){true, GOTL_REPLACE};

    /* A heartbeat would go before the next sample comes, so it may as well be this sample. */
    bool overdue = RANKS && loop->unsent && loop->since[US_FRAME] + to_us(loop->period_ms) >= heartbeat_us(loop);
    if (is_beyond_limits(loop)) {
        reason = GOTL_LIMITS;
    } else if (out_of_range) {
        reason = GOTL_OUT_OF_RANGE;
    } else if (RANKS && (!admit || bits_of(loop->max_rate_hz) < INFINITE_BITS) && has_stepped(loop)) {
        reason = GOTL_STEP;
    } else if (RANKS && !loop->unsent && !loop->sent_confirmed && has_stayed(loop)) {
        reason = GOTL_STEP;
        urgent = false;
        loop->waiting_ask = true;
    } else if (admit || overdue || !loop->has_sent || loop->since[STEPS_SENT] >= loop->max_silence) {
        urgent = false;
        if (!admit) reason = GOTL_MAX_SILENCE;
    } else {
        return (gotl_verdict){false, reason};
    }
    return has_token(loop, urgent) ? (gotl_verdict){true, reason} : (gotl_verdict){false, GOTL_MAX_RATE};
}

static void settle(gotl_loop *loop, bool admitted) {
    if (admitted) take_slot(loop);
    loop->waiting = admitted;
    loop->waiting_ask &= admitted;
    loop->owed = false;
    loop->parked |= loop->unsent && !admitted;
    loop->sent_history |= admitted;
    follow(&loop->admitted_share, flag(admitted), LOOP_SHARE_GAIN);
    follow(&loop->recent_share, flag(admitted), LOOP_RECENT_SHARE_GAIN);
}

/* What the passing of time brings: timeouts, the sample at which a signal has come to rest, and tokens. */
SHARED void attend(gotl_loop *loop) {
    expire(loop);
    if (loop->since[US_SWEPT] >= US(PACKER_SWEEP_MS)) {
        loop->since[US_SWEPT] = 0;
        loop->parked = loop->unsent && !loop->waiting;
        uint32_t rest_us = to_us(at_least(LOOP_REST_PERIODS * loop->period_ms, LOOP_REST_MS));
        if (loop->parked && (loop->owed || loop->since[US_SAMPLE] > rest_us)) {
            loop->parked = false;
            resend(loop);
        }
    }
    if (loop->waiting) refill_radio(loop);
}

static gotl_frame plan_frame(const gotl_loop *loop) {
    gotl_frame frame = {GOTL_KEEPALIVE, loop->needs_probe, loop->next_seq};
    if (sample_wait_us(loop) == 0) {
        frame.kind = (loop->sent_history & 1) && loop->since[STEPS_SENT] > 0 ? GOTL_SAMPLE : GOTL_REPEAT;
        frame.ask_ack = loop->waiting_ask;
    } else if (bare_wait_us(loop) > 0) {
        return (gotl_frame){GOTL_NO_FRAME, false, 0};
    }
    frame.ask_ack |= wants_report(loop);
    return frame;
}

static void record_frame(gotl_loop *loop, gotl_frame frame) {
    if (frame.kind == GOTL_NO_FRAME) return;
    bool has_sample = frame.kind != GOTL_KEEPALIVE;
    open_frame(loop, has_sample, frame.ask_ack);
    loop->since[US_FRAME] = 0;
    if (has_sample || frame.ask_ack) spend_frame(loop);
    if (has_sample) {
        reduce(&loop->radio_tokens, 1);
        loop->radio_busy = loop->hold;
        loop->waiting = loop->waiting_ask = loop->unsent = loop->last_lost = false;
        loop->has_sent = loop->needs_probe = true;
        if (loop->since[STEPS_SENT] > 0) loop->sent_confirmed = false, loop->since[FRAMES_SENT] = 0;
        loop->since[STEPS_EARLIER_SENT] = loop->since[STEPS_SENT];
        loop->since[US_SENT] = loop->since[STEPS_SENT] = loop->since[FRAMES_CARRIED] = 0;
        for (int i = 0; i < GOTL_COMPONENTS; i++) {
            loop->parts[i].earlier_sent = loop->parts[i].sent;
            loop->parts[i].sent = loop->parts[i].x;
        }
    }
    grow(loop, FRAMES_ASK, COUNTS, 1);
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
    loop->heartbeat_us = US(PATH_DEFAULT_HEARTBEAT_MS);
    loop->max_silence = GUARD_DEFAULT_MAX_SILENCE;
    loop->max_rate_hz = loop->least_service_ms = from_bits(INFINITE_BITS);
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        loop->high[i] = from_bits(INFINITE_BITS);
        loop->low[i] = -loop->high[i];
    }
    loop->now_us = now_us;
    grow(loop, US_FRAME, STEPS_SENT, LONG_AGO);
    grow(loop, FRAMES_ASK, COUNTS, LONG_AGO);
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
    uint32_t wait_us = at_most(sample_wait_us(loop), bare_wait_us(loop));
    if (loop->parked) wait_us = at_most(wait_us, until(loop->since[US_SWEPT], US(PACKER_SWEEP_MS)));
    return at_most(wait_us, timeout_wait_us(loop, oldest_request(loop)));
}

gotl_frame gotl_next_frame(gotl_loop *loop, uint32_t now_us) {
    set_clock(loop, now_us);
    attend(loop);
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
    if (!on_air && (loop->frames->flags & OPEN)) mark_lost(loop, 0, true);
    if (loop->radio_busy && (loop->frames->flags & HAS_SAMPLE)) note_done(loop, on_air);
}

void gotl_on_new_peer(gotl_loop *loop) {
    if (loop->since[STEPS_START] > 0) resend(loop);
}
