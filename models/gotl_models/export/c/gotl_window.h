/* Recent frames, and what their ACKs say about the link: gotl_protocol.window. */

/* A frame that is neither OPEN nor ARRIVED is timed out, lost, or too old for any bitmap. */
enum { OPEN = 1, ARRIVED = 2, ASKED = 4, ANSWERED = 8, SETTLED = 16, BLAMED = 32, HAS_SAMPLE = 64 };

static uint32_t age_us(const gotl_loop *loop, const struct gotl_sent *frame) {
    return loop->now_us - ((uint32_t)frame->sent_us[1] << 16 | frame->sent_us[0]);
}

static float loss_gain(const gotl_loop *loop) { return at_least(one_in(loop->judged_at_first + 8u), LOSS_GAIN); }

static bool is_missing(const struct gotl_sent *frame) { return !(frame->flags & (OPEN | ARRIVED)); }

SHARED void judge(gotl_loop *loop, float lost) {
    loop->judged++;
    if (loop->judged_at_first < UINT8_MAX) loop->judged_at_first++;
    follow(&loop->loss, lost, loss_gain(loop));
    follow(&loop->recent_loss, lost, RECENT_LOSS_GAIN);
}

SHARED void mark_lost(gotl_loop *loop, struct gotl_sent *frame, bool blame_channel) {
    if ((frame->flags & OPEN) && blame_channel) {
        judge(loop, 1);
        frame->flags |= BLAMED;
        frame->blamed_at = loop->judged;
    }
    frame->flags &= (uint8_t)~OPEN;
}

SHARED void take_back(float *loss, float blame, float decay, uint8_t since) {
    *loss = at_least(*loss - times_power(blame, decay, since), 0);
}

static void confirm(gotl_loop *loop, uint32_t back) {
    struct gotl_sent *frame = &loop->frames[back];
    if (frame->flags & ARRIVED) return;
    frame->flags = (uint8_t)((frame->flags & ~OPEN) | ARRIVED);
    if ((frame->flags & HAS_SAMPLE) && back < loop->since[FRAMES_SENT]) loop->sent_confirmed = true;
    if (loop->stretch && back < loop->since[FRAMES_STRETCH]) loop->stretch = STRETCHED;
    if (frame->flags & BLAMED) {
        uint8_t since = (uint8_t)(loop->judged - frame->blamed_at);
        take_back(&loop->loss, loss_gain(loop), 1 - LOSS_GAIN, since);
        take_back(&loop->recent_loss, RECENT_LOSS_GAIN, 1 - RECENT_LOSS_GAIN, since);
    } else {
        judge(loop, 0);
    }
}

SHARED void expire(gotl_loop *loop) {
    for (struct gotl_sent *frame = loop->frames + GOTL_FRAMES; frame != loop->frames;) {
        frame--;
        if ((frame->flags & (ASKED | OPEN)) == (ASKED | OPEN) && age_us(loop, frame) > loop->timeout_us)
            mark_lost(loop, frame, true);
    }
}

static void open_frame(gotl_loop *loop, bool has_sample, bool ask_ack) {
    struct gotl_sent *frame = &loop->frames[GOTL_FRAMES - 1];
    mark_lost(loop, frame, frame->flags & ASKED);
    for (; frame != loop->frames; frame--) frame[0] = frame[-1];
    frame->flags = (uint8_t)(OPEN | ask_ack * ASKED | has_sample * HAS_SAMPLE);
    frame->sent_us[0] = (uint16_t)loop->now_us;
    frame->sent_us[1] = (uint16_t)(loop->now_us >> 16);
#if GOTL_OBSERVATION != GOTL_EXTENDED
    frame->age_steps = 0;
    frame->rtt_ms = 0;
#endif
    if (ask_ack) loop->since[US_ASK] = loop->since[FRAMES_ASK] = 0;
    grow(loop, FRAMES_ASK, COUNTS, 1);
    loop->next_seq++;
}

static void measure_rtt(gotl_loop *loop, float rtt_ms) {
    if (!is_positive(loop->srtt_ms)) {
        loop->srtt_ms = loop->least_rtt_ms = rtt_ms;
        loop->rtt_deviation_ms = rtt_ms / 2;
    }
    follow(&loop->rtt_deviation_ms, distance(rtt_ms, loop->srtt_ms), 0.25f);
    follow(&loop->srtt_ms, rtt_ms, 0.125f);
    loop->least_rtt_ms = cut(rtt_ms, loop->least_rtt_ms * 1.002f);
    float timeout_ms = loop->srtt_ms + at_least(4 * loop->rtt_deviation_ms, TIMEOUT_MARGIN_MS);
    loop->timeout_us = (uint32_t)(int32_t)cut(timeout_ms * 1000, LONG_AGO);
}

static void take_ack(gotl_loop *loop, uint32_t own, uint32_t bitmap) {
    if (own >= GOTL_FRAMES || (loop->frames[own].flags & ANSWERED)) return;
    expire(loop);
    struct gotl_sent *answered = &loop->frames[own];
    float rtt_ms = at_least(to_ms(age_us(loop, answered)), 1e-3f);
#if GOTL_OBSERVATION != GOTL_EXTENDED
    /* The authors' networks know no ACK that came after its timeout. */
    if (GOTL_OBSERVATION == GOTL_PAPER || (answered->flags & OPEN)) answered->rtt_ms = rtt_ms;
#endif
    answered->flags |= ANSWERED;
    measure_rtt(loop, rtt_ms);
    uint32_t run = 0;
    for (uint32_t back = GOTL_FRAMES; back-- > own;) {
        struct gotl_sent *frame = &loop->frames[back];
        bool covered = back - own <= BITMAP_BITS;
        if (back == own || (covered && (bitmap >> (back - own - 1) & 1))) {
            run = 0;
            confirm(loop, back);
        } else if (!(frame->flags & SETTLED)) {
            mark_lost(loop, frame, covered && ++run <= LONGEST_COUNTED_RUN);
        }
        frame->flags |= SETTLED;
    }
}
