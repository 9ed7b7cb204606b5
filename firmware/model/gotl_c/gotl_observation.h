/* What the network sees: gotl_protocol.policies.observation. `observe` fills the inputs, and returns the size to
 * compare with the range that the model was trained on. */

#if !GOTL_KEEPS_HISTORY

SHARED float squash(float size, float per_scale) {
    float ratio = cut(size * per_scale, EXTENDED_LARGEST_RATIO), squashed = logarithm(1 + size_of(ratio));
    return bits_of(ratio) < 0 ? -squashed : squashed;
}

static const gotl_component *most_urgent(const gotl_loop *loop) {
    const gotl_component *chosen = loop->parts;
#if GOTL_COMPONENTS > 1
    float most = 0;
    for (const gotl_component *part = chosen; part < loop->parts + GOTL_COMPONENTS; part++) {
        if (!is_positive(part->scale)) continue;
        float need = distance(part->x, part->sent) + (loop->monitor ? 0 : size_of(part->level));
        float urgency = need / (part->spread + part->scale);
        if (smaller(most, urgency)) chosen = part, most = urgency;
    }
#endif
    return chosen;
}

/* Each input is a measure times a gain, plus an offset. These are in sixtieths, which keeps them whole. */
static const struct {
    int16_t gain, offset;
} SCALING[] = {
    {60, -90}, {30, 0}, {30, 0}, {30, 0}, {60, -90}, {30, 0},  /* x */
    {5, -30}, {60, -90}, {60, -72}, {60, 0}, {60, 0},          /* the kind of signal */
    {60, 0}, {60, 0}, {60, 0}, {9, -45}, {9, -90},             /* tags */
    {240, -60}, {240, -120}, {60, -120}, {120, -60},           /* shares and times */
    {60, 0}, {60, -90}, {300, -90}, {300, 0},                  /* T */
    {60, -60}, {60, 0}, {180, -90}, {120, -90}, {60, 0},       /* the radio's reports */
    {60, 0}, {60, -90}, {60, 0},                               /* its pace, and the last frame's fate */
};
typedef char every_input_is_made[sizeof SCALING / sizeof *SCALING == EXTENDED_INPUTS ? 1 : -1];

SHARED float in_periods(const gotl_loop *loop, float time_ms) {
    return logarithm(0.2f + cut(time_ms / at_least(loop->period_ms, 1e-3f), 20));
}

#if RANKS
#include "gotl_response.h"
#endif

static float observe(gotl_loop *loop, word *in) {
    const gotl_component *part = most_urgent(loop);
    float scale = at_least(cut(part->mean_move, part->scale), part->scale * EXTENDED_RESTING_SCALE);
    float per_scale = is_positive(scale) ? 1 / scale : 0;
    float change = distance(part->x, part->sent);
    float origin = loop->monitor ? part->sent : part->x - part->level, level = part->x - origin;
    float mirror = is_positive(-level) ? -per_scale : per_scale;
    in[0].real = squash(level, mirror);
    in[1].real = squash(part->previous - origin, mirror);
    in[2].real = squash(part->before_previous - origin, mirror);
    in[3].real = squash(part->sent - origin, mirror);
    in[4].real = squash(change, per_scale);
    in[5].real = squash(part->x - part->previous, mirror);

    in[6].real = (float)at_most(length_of(part->side_run), 32);
    in[7].real = cut(squash(part->spread, per_scale), 4);
    in[8].real = cut(squash(part->mean_move, per_scale), 4);
    in[9].real = flag(loop->monitor);
    in[10].real = flag(GOTL_COMPONENTS > 1);

    float rtt_ms = is_positive(loop->least_rtt_ms) ? loop->least_rtt_ms : EXTENDED_UNKNOWN_RTT_MS;
    for (int age = 1; age <= 3; age++) in[10 + age].real = flag(loop->sent_history >> age & 1);
    in[14].real = (float)at_most(loop->since[STEPS_SENT], 20);
    in[15].real = (float)at_most(loop->since[STEPS_EARLIER_SENT], 20);
    in[16].real = loop->recent_share;
    in[17].real = root(loop->admitted_share, 2);
    in[18].real = cut(to_ms(loop->since[US_SENT]) / rtt_ms, 3);
    in[19].real = cut(to_ms(loop->since[US_ASK]) / PATH_ASK_EVERY_MS, 1);

    in[20].real = in_periods(loop, rtt_ms);
    in[21].real = cut(at_least(loop->srtt_ms / rtt_ms, 1), 4);
    in[22].real = root(loop->loss, 2);
    in[23].real = loop->recent_loss - loop->loss;

    in[24].real = flag(loop->hold);
    in[25].real = flag(loop->radio_busy);
    in[26].real = root(loop->contention, 2);
    in[27].real = loop->lag;
    in[28].real = loop->excess;
    in[29].real = bits_of(loop->least_service_ms) < INFINITE_BITS ? in_periods(loop, loop->least_service_ms) : 0;

    in[30].real = squash(loop->sent_confirmed ? change : distance(part->x, part->earlier_sent), per_scale);
    in[31].real = flag(loop->last_lost);

    for (int i = 0; i < EXTENDED_INPUTS; i++)
        in[i].real = affine(in[i].real, SCALING[i].gain, SCALING[i].offset) * (1.0f / 60);
    if (!loop->hold) in[26].real = in[27].real = 0;
#if RANKS
    observe_response(loop, part, per_scale, in);
#endif
    return change * per_scale;
}

#else

static float deviation(const gotl_loop *loop) {
    float squares = 0, last = 0;
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        last = loop->parts[i].x - loop->parts[i].reference;
        squares += last * last;
    }
    return GOTL_COMPONENTS == 1 ? last : root(squares, 2);
}

static float on_grid(float size) {
    static const float grid[] = PAPER_GRID;
    for (uint32_t i = 0; i + 1 < sizeof grid / sizeof *grid; i++)
        if (smaller(2 * size, grid[i] + grid[i + 1])) return grid[i];
    return 100 * (float)(int32_t)(size / 100 + 0.5f);
}

static float observe(const gotl_loop *loop, word *in) {
    uint8_t tags[PAPER_TAG_STEPS + 1] = {PAPER_DROPPED};
    if (loop->waiting) tags[1] = PAPER_SENT_UNACKED;
    float acked = 0, total_rtt_ms = 0;
    for (const struct gotl_sent *frame = loop->frames; frame < loop->frames + GOTL_FRAMES; frame++) {
        if (!(frame->flags & HAS_SAMPLE)) continue;
        if (frame->age_steps > PAPER_THROUGHPUT_STEPS) break;
        bool answered = is_positive(frame->rtt_ms);
        if (answered) acked += 1, total_rtt_ms += frame->rtt_ms;
        if (frame->age_steps <= PAPER_TAG_STEPS && tags[frame->age_steps] == PAPER_DROPPED)
            tags[frame->age_steps] = answered ? PAPER_SENT_ACKED : PAPER_SENT_UNACKED;
    }
    float rate = is_positive(acked) ? cut(100 * acked / total_rtt_ms, PAPER_TOP_THROUGHPUT) : 0;
    float throughput = (float)(int32_t)(rate + 0.5f);
    float x = cut(deviation(loop) / UNIT, PAPER_LARGEST_X), size = on_grid(size_of(x));

    for (int i = 0; i < INPUTS; i++) in[i].real = 0;
#if GOTL_OBSERVATION == GOTL_PAPER
    for (int age = 1; age <= PAPER_TAG_STEPS; age++)
        if (tags[age] != PAPER_DROPPED) in[2 * age - 1 - (tags[age] == PAPER_SENT_ACKED)].real = 1;
    in[INPUTS - 2].real = throughput / PAPER_TOP_THROUGHPUT;
    in[INPUTS - 1].real = logarithm(1 + size);
#else
    for (int age = 1; age <= PAPER_TAG_STEPS; age++)
        in[5 * (PAPER_TAG_STEPS - age) + (tags[age] == PAPER_SENT_UNACKED ? 4 : tags[age])].real = 1;
    in[INPUTS - 2].real = (throughput - 5) / 10;
    in[INPUTS - 1].real = (bits_of(x) < 0 ? -size : size) / 4000;
#endif
    return size;
}

#endif
