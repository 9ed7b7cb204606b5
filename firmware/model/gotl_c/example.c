/* A sensor's main loop, with a plant and a lossy radio made up so that it runs on any computer:
 *
 *     cc -O2 example.c gotl.c -o example && ./example
 */

#include <stdio.h>
#include <stdlib.h>

#include "gotl.h"

enum { PERIOD_US = 10000, RADIO_US = 4000, ROUND_TRIP_US = 8000, STEPS = 2000 };

static gotl_loop loop;
static float x[GOTL_COMPONENTS], believed[GOTL_COMPONENTS];
static uint32_t arrived; /* the receiver's record: bit i stands for the i-th frame before the next */

static float chance(void) { return (float)rand() / (float)RAND_MAX; }

/* An unstable plant, whose controller acts on what it believes. */
static void step_plant(void) {
    for (int i = 0; i < GOTL_COMPONENTS; i++) {
        x[i] = 1.2f * x[i] - 0.8f * believed[i] + 3.4f * (chance() - 0.5f);
        believed[i] *= 0.4f;
    }
}

/* On a board this starts the radio, and the two reports come later, from its driver. */
static void transmit(gotl_frame frame, uint32_t now_us) {
    bool delivered = chance() > 0.1f;
    gotl_on_done(&loop, true, now_us + RADIO_US);
    if (delivered && frame.kind != GOTL_KEEPALIVE)
        for (int i = 0; i < GOTL_COMPONENTS; i++) believed[i] = x[i];
    if (delivered && frame.ask_ack) gotl_on_ack(&loop, frame.seq, arrived, now_us + ROUND_TRIP_US);
    arrived = arrived << 1 | delivered;
}

int main(void) {
    int admitted = 0;
    float squares = 0;
    gotl_init(&loop, 0);
    loop.hold = true; /* this radio reports finished frames */
    for (uint32_t now_us = 0; now_us < STEPS * PERIOD_US; now_us += PERIOD_US) {
        step_plant();
        squares += x[0] * x[0];
        admitted += gotl_sample(&loop, x, NULL, now_us).admit;
        /* A board also does this after each report, and when gotl_wait_us(&loop) has passed. */
        gotl_frame frame = gotl_next_frame(&loop, now_us);
        if (frame.kind != GOTL_NO_FRAME) transmit(frame, now_us);
    }
    printf("admitted %d of %d samples; MSE %.2f\n", admitted, STEPS, (double)squares / STEPS);
    return 0;
}
