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

#define OLDEST_MS 500 /* what the plant can bear; under 1000 */

/* The number, or the first of a list, that follows a quoted key. */
static double number(const char *line, const char *key) {
    const char *value = strstr(line, key) + strlen(key);
    return strtod(value + strspn(value, ":[ "), NULL);
}

/* Includes the time for which the line has lain unread. */
static double age_ms(const char *line) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return number(line, "\"age_ms\"") + now.tv_sec * 1e3 + now.tv_nsec / 1e6 - number(line, "\"time_ms\"");
}

int main(int argc, char **argv) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (argc != 3 || strlen(argv[1]) >= sizeof address.sun_path) errx(2, "usage: controller SOCKET LOOP");
    strcpy(address.sun_path, argv[1]);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) err(1, "%s", argv[1]);
    struct timeval patience = {.tv_usec = OLDEST_MS * 1000};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    dprintf(fd, "{\"subscribe\": [%d]}\n", atoi(argv[2]));
    FILE *lines = fdopen(fd, "r");
    setvbuf(stdout, NULL, _IOLBF, 0);

    for (char line[1024];; clearerr(lines)) {
        if (!fgets(line, sizeof line, lines)) {
            int gone = feof(lines) || errno != EAGAIN;
            puts("safe");
            if (gone) errx(1, "the daemon has gone");
        } else if (strstr(line, "\"x\"") && age_ms(line) <= OLDEST_MS) {
            printf("%.0f %.17g\n", number(line, "\"step\""), -0.8 * number(line, "\"x\""));
        } else if (!strstr(line, "\"live\"")) {
            puts("safe"); /* a stale event, or an old sample */
        }
    }
}
