#include "frontend/launcher/vet.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "frontend/launcher/daemons.h"
#include "frontend/text/tokenizer/tokenizer.h"

static int try_planning(const struct hub_files *stubs, struct err *err) {
    const struct options options = {
        .command = COMMAND_PLAN, .backend.text = "cpu", .draft_model.text = "none"};
    struct daemons daemons = DAEMONS;
    int null_fd = open("/dev/null", O_WRONLY | O_CLOEXEC);
    if (null_fd < 0) return err_sys(err, "cannot open /dev/null");
    int status = daemons_start(&daemons, &options, stubs, null_fd, err);
    daemons_fini(&daemons);
    close(null_fd);
    return status;
}

static int try_tokenizer(const char *path, struct err *err) {
    struct gguf *header = gguf_read_file(path, err);
    struct tokenizer *tokenizer = header ? tokenizer_new(header, err) : NULL;
    int status = tokenizer ? 0 : -1;
    tokenizer_free(tokenizer);
    gguf_free(header);
    return status;
}

int vet_support(const struct hub_files *stubs, struct err *err) {
    const char *path = stubs->paths[0];
    if (!(try_planning(stubs, err) < 0 && err->code == ENOTSUP) &&
        !(try_tokenizer(path, err) < 0 && err->code == ENOTSUP))
        return 0;
    /* The stub's name would mean nothing to the user. */
    size_t n_skipped =
        strncmp(err->text, path, strlen(path)) == 0 ? strlen(path) + strlen(": ") : 0;
    return err_set(err, ENOTSUP, "%s", err->text + n_skipped);
}

int vet_model(const struct hub_files *stubs, struct err *err) {
    return vet_support(stubs, err) < 0 ? err_wrap(err, "not downloaded") : 0;
}
