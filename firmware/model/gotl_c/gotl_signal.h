/* Running statistics that make the signal's units irrelevant: gotl_protocol.admission.signal. */

#define LARGEST_VALUE 1e17f /* values are cut to this, so that no sum, square or ratio overflows */

SHARED int8_t extend(int8_t run, bool above) {
    int step = above ? 1 : -1, length = run * step;
    return (int8_t)(step * (length < 0 ? 1 : length + (length < INT8_MAX)));
}

static uint32_t length_of(int8_t run) { return (uint32_t)(run < 0 ? -run : run); }

/* `age` is one less than the samples in the statistics, and stops at 255. */
SHARED float long_gain(const gotl_component *part) { return one_in(part->age + 1u); }

static void track_scale(gotl_component *part, float move) {
    follow(&part->mean_move, move, long_gain(part));
    /* Early on, one wild reading is most of the mean. */
    float at_rest = part->age >= SIGNAL_SHIFT_STEPS ? SIGNAL_AT_REST : 10 * SIGNAL_AT_REST;
    if (smaller(move, affine(part->mean_move, at_rest, 1 / LARGEST_VALUE))) {
        part->false_rests += is_positive((part->previous - part->x) * (part->previous - part->before_previous));
        return;
    }
    part->false_rests = 0;
    if (part->moves < INT8_MAX) part->moves++;
    if (part->moves == 1) {
        part->scale = 0.5f * move;
    } else if (part->moves <= SIGNAL_SEEDING_MOVES) {
        part->scale *= root(0.7f * move / part->scale, part->moves);
    } else {
        bool above = smaller(part->scale, move);
        part->scale_run = extend(part->scale_run, above);
        /* Growth, not a factor: the rounding of a factor near one would add up over the steps. */
        float growth = above ? SIGNAL_SCALE_UP_GROWTH : SIGNAL_SCALE_DOWN_GROWTH;
        int times = part->moves < 8 * SIGNAL_SEEDING_MOVES ? 4 : 1;
        if (part->scale_run > SIGNAL_SHIFT_STEPS || part->scale_run < -SIGNAL_SHIFT_STEPS / 4) {
            growth = above ? 0.15f : -0.15f;
            times = 1;
        }
        while (times--) part->scale = affine(part->scale, growth, part->scale);
    }
}

static void track_level(gotl_component *part, bool has_reference) {
    float gain = long_gain(part);
    float usual = part->spread + part->scale, reach = 3 * usual;
    float offset = part->x - part->centre;
    part->side_run = extend(part->side_run, is_positive(offset));
    bool shifted = length_of(part->side_run) > SIGNAL_SHIFT_STEPS;
    part->centre = affine(shifted ? offset : cut(offset, reach), shifted ? 0.0625f : gain, part->centre);
    float origin = smaller(size_of(part->centre), usual) ? 0 : part->centre;
    part->level = part->x - (has_reference ? part->reference : origin);
    follow(&part->spread, cut(size_of(part->level), reach), at_least(gain, 1.0f / 128));
}

static void begin(gotl_component *part) {
    part->centre = part->trusted = part->x;
    part->scale = part->spread = part->mean_move = 0;
    part->age = part->false_rests = 0;
    part->moves = part->scale_run = part->side_run = 0;
}

SHARED void take_signal(gotl_loop *loop, const float *x, const float *reference) {
    uint32_t tick = loop->since[STEPS_START] - 1;
    if (tick > 0) {
        float gap_ms = to_ms(loop->since[US_SAMPLE]);
        if (tick > SIGNAL_SEEDING_MOVES) gap_ms = cut(gap_ms, affine(loop->period_ms, 4, 1));
        follow(&loop->period_ms, gap_ms, one_in(at_most(tick, 16)));
    }
    loop->since[US_SAMPLE] = 0;
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        gotl_component *part = &loop->parts[i];
        float value = cut(x[i], LARGEST_VALUE);
        if (reference) {
            loop->has_reference = true;
            part->reference = cut(reference[i], LARGEST_VALUE);
        }
        if (tick == 0) part->x = part->previous = part->sent = part->earlier_sent = value;
        part->before_previous = part->previous;
        part->previous = part->x;
        part->x = value;
        bool begins = tick == 0 || part->false_rests >= SIGNAL_FALSE_RESTS;
        if (begins) begin(part);
        float move = distance(value, part->trusted);
        /* A wild value counts only if the next one bears it out. */
        bool wild = part->moves > SIGNAL_SEEDING_MOVES &&
                    smaller(SIGNAL_GLITCH_MOVES * (part->scale + part->mean_move), move);
        if (!wild || differ(part->trusted, part->previous)) {
            part->trusted = value;
            if (!begins && part->age < UINT8_MAX) part->age++;
            track_scale(part, move);
        }
        track_level(part, loop->has_reference);
    }
}
