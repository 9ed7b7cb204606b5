/* When a frame may go, and when it asks for an ACK: gotl_protocol.path.path, .radio and .budget. */

/* The daemon tells its receiver of a longer heartbeat. An export cannot, so it has a bound to rely on. */
#define MOST_STRETCH 3

SHARED uint32_t heartbeat_us(const gotl_loop *loop) {
    uint32_t stretched_us = at_most(to_us(loop->period_ms), loop->may_stretch * MOST_STRETCH * loop->heartbeat_us);
    return no_less(no_less(loop->heartbeat_us, stretched_us), to_us(token_ms(loop)));
}

/* Until a frame is due even if there is nothing to put in it: a heartbeat or a probe. */
SHARED uint32_t bare_wait_us(const gotl_loop *loop) {
    uint32_t gap_us = heartbeat_us(loop);
    if (loop->needs_probe) {
        /* The probes of an outage come less and less often. */
        uint32_t silent_us = loop->unanswered * until(loop->since[US_FRAME], loop->since[US_UNANSWERED]);
        uint32_t slowed_us = no_less(at_most(silent_us / 2, US(PATH_ASK_AGAIN_MS)), silent_us / 100);
        gap_us = at_most(gap_us, no_less(slowed_us, US(PATH_DEFAULT_HEARTBEAT_MS)));
    }
    uint32_t capped_us = to_us(affine(token_ms(loop), 1 - BUDGET_SAVED_FRAMES, loop->frame_debt_ms));
    return no_less(until(loop->since[US_FRAME], gap_us), capped_us);
}

static void spend_frame(gotl_loop *loop) {
    float each_ms = token_ms(loop);
    loop->frame_debt_ms = cut(loop->frame_debt_ms + each_ms, 2 * BUDGET_SAVED_FRAMES * each_ms);
}

static bool wants_report(const gotl_loop *loop) {
    if (loop->since[FRAMES_ASK] >= PATH_ASK_EVERY_FRAMES) return true;
    bool missing = !(loop->frames[loop->since[FRAMES_ASK] - 1].flags & (OPEN | ARRIVED));
    return loop->since[US_ASK] >= (missing ? US(PATH_ASK_AGAIN_MS) : US(PATH_ASK_EVERY_MS));
}

/* The rate falls with the square of the odds of delivery: when every radio is in trouble, more frames hurt all. */
static void refill_radio(gotl_loop *loop) {
    float odds = (1 - loop->loss) / at_least(loop->loss, 1e-3f);
    float per_ms = at_least(times_power(RADIO_RATE_AT_HALF_LOSS_HZ / 1000, odds, 2), RADIO_LEAST_RATE_HZ / 1000);
    float filled = affine(to_ms(loop->since[US_FILLED]), per_ms, loop->radio_tokens);
    loop->radio_tokens = cut(filled, affine(per_ms, RADIO_BURST_MS, RADIO_BURST_FRAMES));
    loop->unpaid_us = smaller(0.999f, filled) ? 0 : to_us((1 - filled) / per_ms);
    loop->since[US_FILLED] = 0;
}

/* Until the radio may be given the sample that waits, unless a report comes first. */
SHARED uint32_t sample_wait_us(const gotl_loop *loop) {
    if (!loop->waiting) return LONG_AGO;
    uint32_t busy_us = loop->radio_busy * until(loop->since[US_SENT], US(RADIO_DONE_TIMEOUT_MS));
    return no_less(until(loop->since[US_FILLED], loop->unpaid_us), busy_us);
}

static void note_done(gotl_loop *loop, bool on_air) {
    if (on_air) {
        float service_ms = to_ms(no_less(loop->since[US_SENT], US(RADIO_SHORTEST_SERVICE_MS)));
        loop->least_service_ms = cut(service_ms, loop->least_service_ms * RADIO_LEAST_SERVICE_CREEP);
        loop->excess = cut(service_ms / loop->least_service_ms - 1, RADIO_MOST_EXCESS);
        float rest_ms = to_ms(until(loop->since[US_SENT], loop->since[US_DONE]));
        bool rested = smaller(RADIO_RESTED_SERVICES * loop->least_service_ms, rest_ms);
        follow(rested ? &loop->contention : &loop->lag, loop->excess, RADIO_GAIN);
    }
    loop->radio_busy = false;
    loop->since[US_DONE] = 0;
}
