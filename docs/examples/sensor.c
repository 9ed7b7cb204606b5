/* Gives a sine to a sensor daemon at 100 Hz.  cc sensor.c -o sensor -lm && ./sensor SOCKET STEPS */
#define _POSIX_C_SOURCE 200809L
#include <err.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (argc != 3 || strlen(argv[1]) >= sizeof address.sun_path) errx(2, "usage: sensor SOCKET STEPS");
    strcpy(address.sun_path, argv[1]);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) err(1, "%s", argv[1]);
    signal(SIGPIPE, SIG_IGN);
    FILE *replies = fdopen(fd, "r");

    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (long step = 0; step < atol(argv[2]); step++) {
        char reply[512];
        /* 17 digits carry a double bit for bit. */
        dprintf(fd, "{\"step\": %ld, \"x\": [%.17g]}\n", step, sin(step / 20.0));
        if (!fgets(reply, sizeof reply, replies)) errx(1, "the daemon has gone");
        if (strstr(reply, "\"error\"")) errx(1, "%s", reply);
        printf("%ld %s\n", step, strstr(reply, "true") ? "admitted" : "dropped");

        due.tv_nsec += 10000000;
        due.tv_sec += due.tv_nsec / 1000000000;
        due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
}
