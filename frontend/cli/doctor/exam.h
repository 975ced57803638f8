/* What the doctor's checks share: a way to read the machine, and a list of findings. */
#ifndef NTX_FRONTEND_CLI_DOCTOR_EXAM_H
#define NTX_FRONTEND_CLI_DOCTOR_EXAM_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "frontend/hub/hub.h"

enum level {
    LEVEL_OK,
    LEVEL_NOTE,    /* matters only to some uses */
    LEVEL_WARNING, /* ntx will run, but slower than it could */
    LEVEL_PROBLEM, /* what was asked for will not run */
};

struct finding {
    const char *topic;
    enum level level;
    char *text, *cure; /* only LEVEL_OK has no cure */
};

struct exam {
    const char *root; /* goes before /sys, /proc and /dev: "" but in the tests */
    const struct hub_files *model;
    const char *drive;
    bool is_wsl, is_virtual;
    uint64_t vram_bytes; /* free on the first GPU, once check_gpu has run */

    const char *topic; /* of the next finding */
    struct finding *findings;
    size_t n_findings;
};

/* The checks. */
void check_gpu(struct exam *exam);
void check_memory(struct exam *exam);
void check_storage(struct exam *exam);
void check_vfio(struct exam *exam);

#define EXAM_PRINTF(at) __attribute__((format(printf, (at), (at) + 1)))

void exam_add(struct exam *exam, enum level level, const char *format, ...) EXAM_PRINTF(3);
void exam_cure(struct exam *exam, const char *format, ...) EXAM_PRINTF(2); /* of the last one */

/* A path or a line, by value, and cut if it is too long. */
struct line {
    char text[PATH_MAX];
};

struct line line_of(const char *format, ...) EXAM_PRINTF(1);

/* These take a `folder` that has the exam's root in it, and give "" for what is not there. */
struct line read_line(const char *folder, const char *name); /* the file's first */
struct line real_path(const char *folder, const char *name);
bool is_there(const char *folder, const char *name);

static inline bool line_is(struct line line, const char *text) {
    return strcmp(line.text, text) == 0;
}

#endif
