#include "frontend/cli/monitor/trace_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frontend/cli/output.h"
#include "shared/log.h"
#include "shared/util.h"

#define LIMIT_BYTES (256 * MIB) /* a browser holds a trace in memory, several times over */
#define OPENING "[{\"name\":\"ntx_trace\""

enum { TRACE_VERSION = 1 };

enum process { IOSERVER, WORKER, FRONTEND, N_PROCESSES };

static const char *const process_names[N_PROCESSES] = {"ntx-ioserver", "ntx-gpuworker",
                                                       "ntx-frontend"};

static const struct {
    const char *name;
    enum process process;
    bool overlaps; /* then its spans are what the format calls async events */
} tracks[TRACE_N_TRACKS] = {
    [TRACE_ON_STORAGE] = {"storage", IOSERVER, true},
    [TRACE_ON_ENGINE] = {"engine", WORKER, false},
    [TRACE_ON_LINK] = {"link", WORKER, false},
    [TRACE_ON_DEVICE] = {"device", WORKER, false},
    [TRACE_ON_CPU] = {"CPU's share", WORKER, false},
    [TRACE_ON_FRONTEND] = {"sampler", FRONTEND, false},
    [TRACE_ON_SPECULATION] = {"speculation", FRONTEND, true},
};

struct trace_file {
    const char *path;
    FILE *stream;
    int32_t pids[N_PROCESSES];
    uint64_t size_bytes, n_spans;
    struct err failure; /* code 0 until a write fails */
};

static void note_failure(struct trace_file *f) {
    if (!f->failure.code) err_format_errno(&f->failure, "cannot write the trace to %s", f->path);
}

__attribute__((format(printf, 2, 3))) static void put(struct trace_file *f, const char *format,
                                                      ...) {
    va_list arguments;
    va_start(arguments, format);
    int size = vfprintf(f->stream, format, arguments);
    va_end(arguments);
    if (size < 0)
        note_failure(f);
    else
        f->size_bytes += (uint64_t)size;
}

/* Leaves the event open for further fields. Our names need no escapes. */
static void begin_event(struct trace_file *f, const char *name, char phase,
                        enum trace_track track) {
    put(f, ",\n{\"name\":\"%s\",\"ph\":\"%c\",\"pid\":%d,\"tid\":%d", name, phase,
        f->pids[tracks[track].process], track + 1);
}

static void put_microseconds(struct trace_file *f, const char *key, uint64_t ns) {
    put(f, ",\"%s\":%" PRIu64 ".%03" PRIu64, key, ns / 1000, ns % 1000);
}

static void put_name(struct trace_file *f, const char *of, enum trace_track track,
                     const char *name) {
    begin_event(f, of, 'M', track);
    put(f, ",\"args\":{\"name\":\"%s\"}}", name);
}

static void put_header(struct trace_file *f, const struct work_model *model) {
    json_t *about =
        json_pack("{s:i,s:o,s:o}", "version", TRACE_VERSION, "model",
                  output_json_text(model->source_name), "device", output_json_text(model->device));
    char *text = json_dumps(about, JSON_COMPACT);
    put(f, OPENING ",\"ph\":\"M\",\"pid\":%d,\"tid\":%d,\"args\":%s}", f->pids[FRONTEND],
        TRACE_ON_FRONTEND + 1, text ? text : "{}");
    free(text);
    json_decref(about);
    for (enum trace_track track = 0; track < TRACE_N_TRACKS; track++) {
        if (track == 0 || tracks[track].process != tracks[track - 1].process)
            put_name(f, "process_name", track, process_names[tracks[track].process]);
        put_name(f, "thread_name", track, tracks[track].name);
    }
}

/* After `--trace`, a slip of the hand could name the model or a batch's input. */
static int check_replaceable(const char *path, struct err *err) {
    struct stat status;
    if (stat(path, &status) < 0 || !S_ISREG(status.st_mode) || status.st_size == 0) return 0;
    char start[sizeof OPENING - 1];
    FILE *old = fopen(path, "re");
    bool is_trace =
        old && fread(start, sizeof start, 1, old) == 1 && memcmp(start, OPENING, sizeof start) == 0;
    if (old) fclose(old);
    if (is_trace) return 0;
    return err_set(err, EEXIST, "%s is not a trace, so --trace will not replace it", path);
}

/* A trace shows the size and time of every request. */
static FILE *create_private(const char *path) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOCTTY, S_IRUSR | S_IWUSR);
    return fd < 0 ? NULL : fdopen(fd, "w");
}

struct trace_file *trace_file_open(const char *path, const struct work_model *model,
                                   const struct work_stats *stats, struct err *err) {
    if (check_replaceable(path, err) < 0) return NULL;
    struct trace_file *f = xcalloc(1, sizeof *f);
    *f = (struct trace_file){path, create_private(path),
                             .pids = {stats->ioserver_pid, stats->worker_pid, getpid()}};
    if (f->stream)
        put_header(f, model);
    else
        note_failure(f);
    if (f->stream && trace_file_flush(f)) return f;
    *err = f->failure;
    if (f->stream) fclose(f->stream);
    free(f);
    return NULL;
}

static void end_with_arguments(struct trace_file *f, const struct trace_span *span) {
    const struct trace_kind_spec *kind = &trace_kinds[span->kind];
    put(f, ",\"args\":{");
    if (kind->has_layer) put(f, "\"layer\":%u%s", span->layer, kind->counts ? "," : "");
    if (kind->counts) put(f, "\"%s\":%" PRIu64, kind->counts, span->amount);
    put(f, "}}");
}

static void begin_async(struct trace_file *f, const struct trace_span *span, char phase,
                        uint64_t time_ns) {
    begin_event(f, trace_kinds[span->kind].name, phase, span->track);
    put(f, ",\"cat\":\"%s\",\"id2\":{\"local\":\"0x%" PRIx64 "\"}", tracks[span->track].name,
        f->n_spans);
    put_microseconds(f, "ts", time_ns);
}

void trace_file_add(struct trace_file *f, const struct trace_span *span) {
    if (f->size_bytes >= LIMIT_BYTES) return;
    f->n_spans++;
    if (tracks[span->track].overlaps) {
        begin_async(f, span, 'b', span->start_ns);
        end_with_arguments(f, span);
        begin_async(f, span, 'e', span->end_ns);
        put(f, "}");
    } else {
        begin_event(f, trace_kinds[span->kind].name, 'X', span->track);
        put_microseconds(f, "ts", span->start_ns);
        put_microseconds(f, "dur", span->end_ns - span->start_ns);
        end_with_arguments(f, span);
    }
}

bool trace_file_flush(struct trace_file *f) {
    if (fflush(f->stream) != 0) note_failure(f);
    return !f->failure.code && f->size_bytes < LIMIT_BYTES;
}

int trace_file_close(struct trace_file *f, uint64_t n_lost, struct err *err) {
    bool is_cut = f->size_bytes >= LIMIT_BYTES;
    begin_event(f, "ntx_trace_end", 'M', TRACE_ON_FRONTEND);
    put(f, ",\"args\":{\"lost_spans\":%" PRIu64 ",\"cut\":%s}}]\n", n_lost,
        is_cut ? "true" : "false");
    if (fclose(f->stream) != 0) note_failure(f);
    int status = f->failure.code ? -1 : 0;
    if (status < 0)
        *err = f->failure;
    else if (is_cut)
        log_note("%s ends early, at the limit of %s", f->path, format_size(LIMIT_BYTES).text);
    free(f);
    return status;
}
