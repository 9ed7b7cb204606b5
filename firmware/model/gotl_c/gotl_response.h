/* What the far end does with a sample, and the inputs that come of it: gotl_protocol.admission.response and
 * gotl_protocol.policies.observation.ranked. */

typedef char every_ranked_input_is_made[INPUTS == 39 ? 1 : -1];

/* For an `age` of one step or more. */
SHARED struct gotl_sums *sums_at(gotl_loop *loop, uint32_t age) {
    return &loop->response[at_most(at_most(age - 1, (age + 7) / 2), GOTL_AGES - 1)];
}

/* `sent` is the deviation last sent, which is thought to have arrived. */
static void learn(gotl_loop *loop, const gotl_component *part, float sent, float delay_steps) {
    float size = affine(sent, sent, affine(part->spread, part->spread, times_power(0.0625f, part->level, 2)));
    if (smaller(size, 1 / LARGEST_VALUE / LARGEST_VALUE)) return;
    uint32_t age = loop->since[STEPS_SENT];
    struct gotl_sums *sums = sums_at(loop, age);
    float gain = sent / size;
    sums->cross = affine(gain, part->level, RESPONSE_MEMORY * sums->cross);
    sums->square = affine(gain, sent, RESPONSE_MEMORY * sums->square);
    if (smaller(delay_steps + RESPONSE_SETTLING_STEPS, (float)age)) {
        float surprise = affine(-loop->pull, sent, part->x - part->previous);
        loop->pull = affine(cut(gain * surprise, 1), 1 - RESPONSE_MEMORY, loop->pull);
    }
}

/* The share of a sent deviation that is usually left after `age` steps. */
SHARED float kept(gotl_loop *loop, uint32_t age, float delay_steps) {
    if (loop->monitor) return 1;
    const struct gotl_sums *sums = sums_at(loop, age);
    float prior = smaller(delay_steps, (float)age) ? 0 : RESPONSE_PRIOR_WEIGHT;
    return (sums->cross + prior) / (sums->square + RESPONSE_PRIOR_WEIGHT);
}

SHARED float surprise_of(const gotl_component *part, float share, float sent, float per_scale) {
    return squash(distance(part->level, share * sent), per_scale) - 1.5f;
}

static void observe_response(gotl_loop *loop, const gotl_component *part, float per_scale, word *in) {
    float delay = affine(loop->srtt_ms / at_least(loop->period_ms, 1e-3f), 0.5f, 1);
    float origin = part->x - part->level, sent = part->sent - origin;
    if (!loop->monitor && !loop->last_lost && loop->has_sent) learn(loop, part, sent, delay);
    float share = kept(loop, loop->since[STEPS_SENT], delay);
    float earlier_share = kept(loop, loop->since[STEPS_EARLIER_SENT], delay);
    float if_lost = surprise_of(part, earlier_share, part->earlier_sent - origin, per_scale);
    float risk = loop->sent_confirmed ? 0 : 2 * root(loop->loss, 2);
    in[32].real = loop->last_lost ? if_lost : surprise_of(part, share, sent, per_scale);
    in[33].real = risk * (if_lost - in[32].real);
    in[34].real = cut(share, 2);
    in[35].real = cut(6 * loop->pull, 2);
    in[36].real = logarithm((float)at_most(loop->since[STEPS_SENT], 40)) - 1;
    in[37].real = logarithm(cut(delay, 40)) - 0.7f;
    in[38].real = risk;
}
