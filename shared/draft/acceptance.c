#include "shared/draft/acceptance.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/log.h"
#include "shared/user_state.h"
#include "shared/util.h"

#define FIRST_LINE "ntx-acceptance 1\n"

enum {
    ASSUMED_GUESSES = 64, /* what an assumption counts for: one short answer */
    MOST_GUESSES = 4096,  /* a few long answers, which tell the share to within 1% */
    MOST_AGE_S = 7 * 24 * 3600,
};

static int open_record(uint64_t pair_id, int flags) {
    char name[sizeof "drafts/0123456789abcdef"];
    snprintf(name, sizeof name, "drafts/%016" PRIx64, pair_id);
    return user_state_open(name, flags);
}

static struct acceptance parse(const char *text) {
    struct acceptance record, none = {0};
    char *end;
    if (strncmp(text, FIRST_LINE, strlen(FIRST_LINE)) != 0) return none;
    record.n_right = strtoull(text + strlen(FIRST_LINE), &end, 10);
    record.n_guesses = strtoull(end, &end, 10);
    if (strcmp(end, "\n") != 0) return none;
    return record.n_right <= record.n_guesses && record.n_guesses <= MOST_GUESSES ? record : none;
}

struct acceptance acceptance_load(uint64_t pair_id) {
    char text[64] = "";
    int fd = open_record(pair_id, O_RDONLY);
    if (fd < 0) return (struct acceptance){0};
    struct stat file;
    if (fstat(fd, &file) < 0 || file.st_mtime < time(NULL) - MOST_AGE_S ||
        read(fd, text, sizeof text - 1) < 0)
        text[0] = '\0';
    close(fd);
    return parse(text);
}

void acceptance_store(uint64_t pair_id, struct acceptance seen) {
    if (seen.n_guesses == 0) return;
    struct acceptance old = acceptance_load(pair_id);
    uint64_t n_guesses = old.n_guesses + seen.n_guesses, n_kept = min_u64(n_guesses, MOST_GUESSES);
    uint64_t n_right = (old.n_right + seen.n_right) * n_kept / n_guesses;

    int fd = open_record(pair_id, O_WRONLY | O_CREAT | O_TRUNC);
    if (fd < 0 || dprintf(fd, FIRST_LINE "%" PRIu64 " %" PRIu64 "\n", n_right, n_kept) < 0)
        log_debug("cannot save the draft's acceptance: %s", strerror(errno));
    if (fd >= 0) close(fd);
}

double acceptance_estimate(struct acceptance counted, double assumed) {
    return ((double)counted.n_right + assumed * ASSUMED_GUESSES) /
           (double)(counted.n_guesses + ASSUMED_GUESSES);
}
