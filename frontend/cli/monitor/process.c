#include "frontend/cli/monitor/process.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shared/util.h"

enum { TEXT_BYTES = 4096 };

/* Frees `path`. The text is empty if it cannot be read. */
static void read_text(char *path, char text[TEXT_BYTES]) {
    FILE *file = fopen(path, "re");
    text[file ? fread(text, 1, TEXT_BYTES - 1, file) : 0] = '\0';
    if (file) fclose(file);
    free(path);
}

/* Fields 14 and 15 in proc_pid_stat(5). Field 2 is the name, which may hold any character. */
static double read_cpu_s(char *path) {
    char text[TEXT_BYTES];
    read_text(path, text);
    char *at = strrchr(text, ')');
    for (int field = 2; at && field < 14; field++) at = strchr(at + 1, ' ');
    if (!at) return NAN;
    double user_ticks = strtod(at, &at);
    return (user_ticks + strtod(at, NULL)) / (double)sysconf(_SC_CLK_TCK);
}

static double number_after(const char *text, const char *label) {
    const char *at = strstr(text, label);
    return at ? strtod(at + strlen(label), NULL) : NAN;
}

struct process process_unknown(int32_t pid) {
    return (struct process){pid, NAN, NAN, NAN, NAN, NAN};
}

struct process process_look(int32_t pid) {
    char status[TEXT_BYTES];
    read_text(xasprintf("/proc/%d/status", pid), status);
    return (struct process){
        .pid = pid,
        .uid = number_after(status, "\nUid:"),
        .cpu_s = read_cpu_s(xasprintf("/proc/%d/stat", pid)),
        .main_thread_cpu_s = read_cpu_s(xasprintf("/proc/%d/task/%d/stat", pid, pid)),
        .resident_bytes = number_after(status, "\nVmRSS:") * KIB,
        .shared_bytes = number_after(status, "\nRssShmem:") * KIB,
    };
}
