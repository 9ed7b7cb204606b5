/* Gives an export the calls recorded in events.bin, and counts the steps at which it answers otherwise.
 *
 * The recorded ACKs answer the recorded frames, so after a difference the recorded choice takes the place
 * of the export's own. Nothing else is corrected: every estimate is the export's own from start to end.
 */

#include <stdio.h>
#include <string.h>

/* A second copy, for its private functions. The calls that are checked go to the one that is linked. */
#define gotl_init copy_init
#define gotl_sample copy_sample
#define gotl_next_frame copy_next_frame
#define gotl_wait_us copy_wait_us
#define gotl_on_ack copy_on_ack
#define gotl_on_done copy_on_done
#define gotl_on_new_peer copy_on_new_peer
#include "gotl.c"
#undef gotl_init
#undef gotl_sample
#undef gotl_next_frame
#undef gotl_wait_us
#undef gotl_on_ack
#undef gotl_on_done
#undef gotl_on_new_peer

extern __typeof__(copy_init) gotl_init;
extern __typeof__(copy_sample) gotl_sample;
extern __typeof__(copy_next_frame) gotl_next_frame;
extern __typeof__(copy_wait_us) gotl_wait_us;
extern __typeof__(copy_on_ack) gotl_on_ack;
extern __typeof__(copy_on_done) gotl_on_done;
extern __typeof__(copy_on_new_peer) gotl_on_new_peer;

#include "meter.h"

enum { START, TAKE, POLL, ACK, DONE, NEW_PEER };
enum { WAIT_SLACK_US = 50 }; /* tokens are floats, whose rounding adds up while a cap binds */

/* What the fields hold for each type is in tests/support/recording.py. */
static struct event {
    uint8_t type, a, b, c;
    uint32_t now_us, m, n;
    float x[GOTL_COMPONENTS], y[GOTL_COMPONENTS];
} events[4096];

static gotl_loop loop, before;
static unsigned long steps, different, most_instructions, stack_bytes;
static unsigned long long instructions;
static bool step_differs;

static void start(const struct event *e) {
    gotl_init(&loop, e->now_us);
    loop.monitor = e->a;
    loop.hold = e->b;
    loop.may_stretch = e->c;
    loop.heartbeat_us = e->m;
    if (loop.monitor) loop.max_silence = UINT32_MAX;
    memcpy(&loop.max_rate_hz, &e->n, sizeof e->n);
    memcpy(loop.low, e->x, sizeof e->x);
    memcpy(loop.high, e->y, sizeof e->y);
}

static void count_difference(void) {
    different += !step_differs;
    step_differs = true;
}

SHARED void follow_verdict(const struct event *e) {
    loop = before;
    set_clock(&loop, e->now_us);
    take_sample(&loop, e->x, e->c ? e->y : NULL);
    review(&loop);
    settle(&loop, e->a);
}

SHARED void follow_frame(const struct event *e) {
    loop = before;
    set_clock(&loop, e->now_us);
    attend(&loop);
    record_frame(&loop, (gotl_frame){e->a, e->b, 0});
}

/* Notes the stack that the checked calls took, before the second copy adds its own. */
#define MEASURE_STACK()                             \
    do {                                            \
        uint32_t used = stack_used();               \
        if (used > stack_bytes) stack_bytes = used; \
    } while (0)

SHARED void replay(size_t count) {
    paint_stack();
    for (const struct event *e = events; e < events + count; e++) {
        void (*correct)(const struct event *) = NULL;
        before = loop;
        if (e->type == TAKE) {
            uint32_t then = meter_now();
            gotl_verdict verdict = gotl_sample(&loop, e->x, e->c ? e->y : NULL, e->now_us);
            uint32_t spent = instructions_since(then);
            instructions += spent;
            if (spent > most_instructions) most_instructions = spent;
            steps++;
            step_differs = false;
            if (verdict.admit != e->a || verdict.reason != e->b) correct = follow_verdict;
        } else if (e->type == POLL) {
            gotl_frame frame = gotl_next_frame(&loop, e->now_us);
            if (frame.kind != e->a || frame.ask_ack != e->b || frame.seq != e->m) correct = follow_frame;
            else if (gotl_wait_us(&loop) + WAIT_SLACK_US - e->n > 2 * WAIT_SLACK_US) count_difference();
        } else if (e->type == ACK) {
            gotl_on_ack(&loop, (uint16_t)e->m, e->n, e->now_us);
        } else if (e->type == DONE) {
            gotl_on_done(&loop, e->a, e->now_us);
        } else if (e->type == NEW_PEER) {
            gotl_on_new_peer(&loop);
        } else {
            start(e);
        }
        if (correct) {
            count_difference();
            MEASURE_STACK();
            correct(e);
            paint_stack();
        }
    }
    MEASURE_STACK();
}

int main(void) {
    FILE *file = fopen("events.bin", "rb");
    if (!file) return perror("events.bin"), 1;
    meter_start();
    for (size_t count; (count = fread(events, sizeof *events, sizeof events / sizeof *events, file));)
        replay(count);
    printf("%lu %lu %lu %lu %lu %lu\n", steps, different, (unsigned long)(instructions / steps), most_instructions,
           (unsigned long)sizeof loop, stack_bytes);
    return fclose(file);
}
