#include "frontend/cli/progress.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "shared/log.h"
#include "shared/util.h"

enum { NS_PER_MS = 1000000, DELAY_MS = 250, BAR_COLUMNS = 20, LINE_BYTES = 160 };

void progress_begin(struct progress *progress, const char *label, enum progress_unit unit) {
    progress_end(progress);
    if (log_level() == LOG_QUIET || !isatty(STDERR_FILENO)) return;
    *progress = (struct progress){.unit = unit, .start_ns = now_ns()};
    /* With ASCII alone, a byte is a column. */
    for (size_t i = 0; label[i] && i + 1 < sizeof progress->label; i++)
        progress->label[i] = isprint((unsigned char)label[i]) ? label[i] : '?';
}

void progress_update(struct progress *progress, uint64_t done, uint64_t total) {
    if (!progress->start_ns) return;
    progress->done_ns = now_ns();
    if (!progress->first_ns || done < progress->first) {
        progress->first = done;
        progress->first_ns = progress->done_ns;
    }
    progress->done = min_u64(done, total);
    progress->total = total;
    progress_tick(progress);
}

static void describe_counts(const struct progress *progress, char *text, size_t size) {
    if (progress->unit == PROGRESS_BYTES)
        snprintf(text, size, "%s / %s", format_size(progress->done).text,
                 format_size(progress->total).text);
    else
        snprintf(text, size, "%" PRIu64 " / %" PRIu64 " %s", progress->done, progress->total,
                 progress->unit == PROGRESS_LINES ? "lines" : "tokens");
}

static void describe_time(const struct progress *progress, uint64_t now, char *text, size_t size) {
    uint64_t seconds = (now - progress->start_ns) / 1000 / NS_PER_MS;
    bool has_rate = progress->done > progress->first;
    if (has_rate) {
        double ns_each = (double)(progress->done_ns - progress->first_ns) /
                         (double)(progress->done - progress->first);
        double left_s = ns_each * (double)(progress->total - progress->done) / 1e9;
        seconds = left_s < UINT32_MAX ? (uint64_t)left_s + 1 : UINT32_MAX;
    }
    snprintf(text, size, "%" PRIu64 ":%02" PRIu64 "%s", seconds / 60, seconds % 60,
             has_rate ? " left" : "");
}

/* A line that wrapped could not be drawn over. */
static int usable_columns(void) {
    struct winsize window;
    bool is_known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
    return (is_known ? window.ws_col : 80) - 1;
}

static void draw(const struct progress *progress, uint64_t now) {
    char counts[64], time[48], figures[LINE_BYTES];
    describe_counts(progress, counts, sizeof counts);
    describe_time(progress, now, time, sizeof time);
    int length;
    if (progress->total) {
        double share = (double)progress->done / (double)progress->total;
        length = snprintf(figures, sizeof figures, " [%-*.*s] %3d%% %s %s", BAR_COLUMNS,
                          (int)(share * BAR_COLUMNS), "####################", (int)(share * 100),
                          counts, time);
    } else {
        length = snprintf(figures, sizeof figures, " %s", time);
    }
    int columns = usable_columns();
    dprintf(STDERR_FILENO, "\r%.*s%.*s\033[K", columns > length ? columns - length : 0,
            progress->label, columns, figures);
}

void progress_tick(struct progress *progress) {
    uint64_t now = now_ns();
    if (!progress->start_ns || (now - progress->start_ns) / NS_PER_MS < DELAY_MS ||
        (now - progress->drawn_ns) / NS_PER_MS < PROGRESS_INTERVAL_MS)
        return;
    draw(progress, now);
    progress->drawn_ns = now;
}

void progress_end(struct progress *progress) {
    if (progress->drawn_ns) dprintf(STDERR_FILENO, "\r\033[K");
    *progress = (struct progress){0};
}
