#include "frontend/cli/doctor/exam.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "shared/sysfs.h"
#include "shared/util.h"

#define FORMAT_LINE(line, format)                                                                  \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        vsnprintf((line).text, sizeof(line).text, format, arguments);                              \
        va_end(arguments);                                                                         \
    } while (0)

void exam_add(struct exam *exam, enum level level, const char *format, ...) {
    struct line line;
    FORMAT_LINE(line, format);
    exam->findings = xrealloc(exam->findings, exam->n_findings + 1, sizeof *exam->findings);
    exam->findings[exam->n_findings++] =
        (struct finding){exam->topic, level, xstrdup(line.text), NULL};
}

void exam_cure(struct exam *exam, const char *format, ...) {
    struct line line;
    FORMAT_LINE(line, format);
    exam->findings[exam->n_findings - 1].cure = xstrdup(line.text);
}

struct line line_of(const char *format, ...) {
    struct line line;
    FORMAT_LINE(line, format);
    return line;
}

struct line read_line(const char *folder, const char *name) {
    char *text = sysfs_read(folder, name);
    struct line line = line_of("%.*s", (int)strcspn(text, "\n"), text);
    free(text);
    return line;
}

struct line real_path(const char *folder, const char *name) {
    struct line line;
    if (!realpath(line_of("%s/%s", folder, name).text, line.text)) line.text[0] = '\0';
    return line;
}

bool is_there(const char *folder, const char *name) {
    return access(line_of("%s/%s", folder, name).text, F_OK) == 0;
}
