/* Every call, field and name of the C export that the manual of gotl 0.1.0 showed. Prints the frames sent. */
#include <stdio.h>

#include "gotl.h"

int main(void) {
    static gotl_loop loop;
    uint32_t now_us = 0;
    int frames = 0;
    gotl_init(&loop, now_us);
    loop.hold = loop.may_stretch = true;
    loop.monitor = false;
    loop.heartbeat_us = 200000;
    loop.max_silence = 20;
    loop.max_rate_hz = 50;
    loop.low[0] = -100;
    loop.high[0] = 100;
    for (int step = 0; step < 200; step++, now_us += 10000) {
        float x[] = {(float)(step * 7 % 11) - 5};
        if (gotl_sample(&loop, x, NULL, now_us).reason == GOTL_NOT_FINITE) return 1;
        gotl_frame frame = gotl_next_frame(&loop, now_us);
        if (frame.kind == GOTL_NO_FRAME) continue;
        frames += frame.kind != GOTL_KEEPALIVE;
        gotl_on_done(&loop, true, now_us + 2000);
        if (frame.ask_ack) gotl_on_ack(&loop, frame.seq, UINT32_MAX, now_us + 5000);
        (void)gotl_wait_us(&loop);
    }
    printf("%d\n", frames);
}
