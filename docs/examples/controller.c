/* A proportional controller that fails safe.  cc controller.c -o controller && ./controller SOCKET LOOP */
#define _POSIX_C_SOURCE 200809L
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>

#define FROZEN_S 1 /* the daemon writes a pulse every 200 ms */

/* The number, or the first of a list, that follows a quoted key. */
static double number(const char *line, const char *key) {
    const char *value = strstr(line, key) + strlen(key);
    return strtod(value + strspn(value, ":[ "), NULL);
}

/* Whether the line was written long ago, as when this process has been held up. */
static int is_old(const char *line) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9 - number(line, "\"time_ms\"") / 1e3 > FROZEN_S;
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (argc != 3 || strlen(argv[1]) >= sizeof address.sun_path) errx(2, "usage: controller SOCKET LOOP");
    strcpy(address.sun_path, argv[1]);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) err(1, "%s", argv[1]);
    struct timeval patience = {.tv_sec = FROZEN_S};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    dprintf(fd, "{\"subscribe\": [%d], \"pulse\": true}\n", atoi(argv[2]));
    FILE *lines = fdopen(fd, "r");
    setvbuf(stdout, NULL, _IOLBF, 0);

    /* The greeting may hold an old sample before its "stale". It ends with the first pulse. */
    int greeted = 0, stale = 0;
    for (char line[1024];; clearerr(lines)) {
        if (!fgets(line, sizeof line, lines)) {
            int gone = feof(lines) || (errno != EAGAIN && errno != EINTR);
            puts("safe");
            if (gone) errx(1, "the daemon has gone");
        } else if (strstr(line, "\"x\"")) {
            if (!greeted || stale || is_old(line) || strstr(line, "[null")) puts("safe");
            else printf("%.0f %.17g\n", number(line, "\"step\""), -0.8 * number(line, "\"x\""));
        } else if (strstr(line, "\"pulse\"")) {
            greeted = 1;
        } else if ((stale = !strstr(line, "\"live\""))) {
            puts("safe");
        }
    }
}
