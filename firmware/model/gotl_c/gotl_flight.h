/* Recent frames, and what their ACKs say about the link: gotl_protocol.path.flight. `back` counts from the
 * newest frame. */

/* A frame that is neither OPEN nor ARRIVED is timed out (LATE), lost, or too old for any bitmap. */
enum { OPEN = 1, ARRIVED = 2, ASKED = 4, ANSWERED = 8, SETTLED = 16, BLAMED = 32, HAS_SAMPLE = 64, LATE = 128 };

static uint32_t age_us(const gotl_loop *loop, const struct gotl_sent *frame) {
    return loop->now_us - ((uint32_t)frame->sent_us[1] << 16 | frame->sent_us[0]);
}

SHARED float loss_gain(const gotl_loop *loop) {
    return at_least(one_in(loop->judged_at_first + 8u), FLIGHT_LOSS_GAIN);
}

SHARED uint32_t timeout_us(const gotl_loop *loop) {
    if (!is_positive(loop->srtt_ms)) return US(FLIGHT_FIRST_TIMEOUT_MS);
    return to_us(loop->srtt_ms + at_least(4 * loop->rtt_deviation_ms, FLIGHT_TIMEOUT_MARGIN_MS));
}

static bool has_last_sample(const gotl_loop *loop, uint32_t back) { return back + 1 == loop->since[FRAMES_CARRIED]; }

SHARED void judge(gotl_loop *loop, float lost) {
    loop->judged++;
    if (loop->judged_at_first < UINT8_MAX) loop->judged_at_first++;
    follow(&loop->loss, lost, loss_gain(loop));
    follow(&loop->recent_loss, lost, FLIGHT_RECENT_LOSS_GAIN);
}

SHARED void mark_lost(gotl_loop *loop, uint32_t back, bool blame_channel) {
    struct gotl_sent *frame = &loop->frames[back];
    uint8_t flags = frame->flags;
    if ((flags & OPEN) && blame_channel) {
        judge(loop, 1);
        flags |= BLAMED;
        frame->blamed_at = loop->judged;
    }
    frame->flags = flags & (uint8_t) ~(OPEN | LATE);
    if ((flags & (OPEN | LATE)) && has_last_sample(loop, back)) repair(loop);
}

static void confirm(gotl_loop *loop, uint32_t back) {
    struct gotl_sent *frame = &loop->frames[back];
    if (frame->flags & ARRIVED) return;
    frame->flags = (uint8_t)((frame->flags & ~(OPEN | LATE)) | ARRIVED);
    if ((frame->flags & HAS_SAMPLE) && back < loop->since[FRAMES_SENT]) loop->sent_confirmed = true;
    if (has_last_sample(loop, back)) loop->last_lost = false;
    if (frame->flags & BLAMED) {
        /* Take back what is left of the blame. */
        uint8_t since = (uint8_t)(loop->judged - frame->blamed_at);
        reduce(&loop->loss, times_power(loss_gain(loop), 1 - FLIGHT_LOSS_GAIN, since));
        reduce(&loop->recent_loss, times_power(FLIGHT_RECENT_LOSS_GAIN, 1 - FLIGHT_RECENT_LOSS_GAIN, since));
    } else {
        judge(loop, 0);
    }
}

/* The frame that will time out first, or -1. */
SHARED int oldest_request(const gotl_loop *loop) {
    int back = GOTL_FRAMES - 1;
    while (back >= 0 && (loop->frames[back].flags & (ASKED | OPEN)) != (ASKED | OPEN)) back--;
    return back;
}

SHARED uint32_t timeout_wait_us(const gotl_loop *loop, int back) {
    return back < 0 ? LONG_AGO : until(age_us(loop, &loop->frames[back]), timeout_us(loop));
}

static void expire(gotl_loop *loop) {
    for (int back; timeout_wait_us(loop, back = oldest_request(loop)) == 0;) {
        mark_lost(loop, (uint32_t)back, true);
        loop->frames[back].flags |= LATE;
    }
}

static void open_frame(gotl_loop *loop, bool has_sample, bool ask_ack) {
    struct gotl_sent *frame = &loop->frames[GOTL_FRAMES - 1];
    mark_lost(loop, GOTL_FRAMES - 1, frame->flags & ASKED);
    for (; frame != loop->frames; frame--) frame[0] = frame[-1];
    frame->flags = (uint8_t)(OPEN | ask_ack * ASKED | has_sample * HAS_SAMPLE);
    frame->sent_us[0] = (uint16_t)loop->now_us;
    frame->sent_us[1] = (uint16_t)(loop->now_us >> 16);
#if GOTL_KEEPS_HISTORY
    frame->age_steps = 0;
    frame->rtt_ms = 0;
#endif
    if (!loop->unanswered) loop->since[US_UNANSWERED] = 0;
    loop->unanswered |= ask_ack;
    if (ask_ack) loop->since[US_ASK] = loop->since[FRAMES_ASK] = 0;
    loop->next_seq++;
}

static void measure_rtt(gotl_loop *loop, uint32_t rtt_us) {
    float rtt_ms = to_ms(rtt_us);
    bool first = !is_positive(loop->srtt_ms);
    loop->least_rtt_ms = first ? rtt_ms : cut(rtt_ms, loop->least_rtt_ms * FLIGHT_LEAST_RTT_CREEP);
    if (first || until(US(FLIGHT_STALE_TIMEOUT_MS), timeout_us(loop)) / 8 > rtt_us) {
        loop->srtt_ms = rtt_ms;
        loop->rtt_deviation_ms = rtt_ms / 2;
    }
    follow(&loop->rtt_deviation_ms, distance(rtt_ms, loop->srtt_ms), 0.25f);
    follow(&loop->srtt_ms, rtt_ms, 0.125f);
}

static void take_ack(gotl_loop *loop, uint32_t own, uint32_t bitmap) {
    if (own >= GOTL_FRAMES || (loop->frames[own].flags & ANSWERED)) return;
    struct gotl_sent *answered = &loop->frames[own];
    /* An outage says nothing about how crowded the channel is afterwards. */
    bool outage = loop->unanswered && loop->since[US_UNANSWERED] > US(FLIGHT_OUTAGE_MS) + timeout_us(loop);
    if (outage) loop->loss = loop->recent_loss = loop->answered_loss;
    loop->unanswered = false;
    if (own < loop->since[FRAMES_CARRIED]) loop->needs_probe = false;
    uint32_t rtt_us = no_less(age_us(loop, answered), 1), run = 0;
#if GOTL_KEEPS_HISTORY
    /* The authors' networks know no ACK that came after its timeout. */
    if (GOTL_OBSERVATION == GOTL_PAPER ? !(answered->flags & ARRIVED) : answered->flags & OPEN)
        answered->rtt_ms = to_ms(rtt_us);
#endif
    answered->flags |= ANSWERED;
    measure_rtt(loop, rtt_us);
    for (uint32_t back = GOTL_FRAMES; back-- > own;) {
        struct gotl_sent *frame = &loop->frames[back];
        bool covered = back - own < FLIGHT_BITMAP_BITS, settled = frame->flags & SETTLED;
        if (outage && !settled && back > own) frame->flags &= (uint8_t)~BLAMED;
        frame->flags |= SETTLED;
        if (covered && ((bitmap << 1 | 1) >> (back - own) & 1)) {
            run = 0;
            confirm(loop, back);
        } else if (!settled) {
            mark_lost(loop, back, covered && ++run <= FLIGHT_LONGEST_COUNTED_RUN);
        }
    }
    loop->answered_loss = loop->loss;
}
