#include "frontend/cli/limits.h"

#include <errno.h>
#include <stdint.h>
#include <sys/resource.h>

#include "shared/util.h"

/* The daemons need about 30 for a model of one file, and CUDA's driver as many again. */
enum { LEAST_OPEN_FILES = 64 };
enum { USUAL_OPEN_FILES = 1024 }; /* room for all the connections that a server takes */

static rlim_t limit_of(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

int limits_check(struct err *err) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_cur >= USUAL_OPEN_FILES) return 0;
    limit.rlim_cur = limit.rlim_max;
    if (limit.rlim_max >= LEAST_OPEN_FILES && setrlimit(RLIMIT_NOFILE, &limit) == 0) return 0;
    return err_set(err, EMFILE, "ntx needs at least %d open files", LEAST_OPEN_FILES);
}

void limits_explain(struct err *failure) {
    static const struct {
        int resource;
        char flag;
    } sizes[] = {{RLIMIT_AS, 'v'}, {RLIMIT_DATA, 'd'}};
    int code = failure->code;
    if (code == EMFILE)
        err_format(failure, code, "%s; `ulimit -n` allows %ju, so raise that", failure->text,
                   (uintmax_t)limit_of(RLIMIT_NOFILE));
    if (code == EFBIG && limit_of(RLIMIT_FSIZE) != RLIM_INFINITY)
        err_format(failure, code, "%s; `ulimit -f` allows %s, so lift that", failure->text,
                   format_size(limit_of(RLIMIT_FSIZE)).text);
    /* A program that malloc fails ends itself, and threads need room for their stacks. */
    if (code != ENOMEM && code != ECHILD && code != EAGAIN) return;
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        if (limit_of(sizes[i].resource) != RLIM_INFINITY)
            err_format(
                failure, code,
                "%s; `ulimit -%c` allows %s, and ntx reserves far more than it uses, so lift "
                "that and give --ram instead",
                failure->text, sizes[i].flag, format_size(limit_of(sizes[i].resource)).text);
}
