/* The real ntx-ioserver as a child, started as the launcher starts it, and a client of it. Tests
 * run from the top of the build folder. */
#ifndef NTX_TESTS_IO_RIG_H
#define NTX_TESTS_IO_RIG_H

#include "gpuworker/io/client.h"
#include "tests/io/check.h"

struct rig {
    const char *address;   /* "socket" unless the test sets another */
    bool (*prepare)(void); /* runs in the child before exec; if it fails, the test is skipped */
    pid_t server;
    int launcher_fd;
    struct io_client *io;
};

extern struct rig rig;

int rig_set_up(void **state);
int rig_tear_down(void **state);
#define RIG_TEST(name) cmocka_unit_test_setup_teardown(name, rig_set_up, rig_tear_down)

#define ARGUMENTS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Puts the ioserver's report into `error`, and returns whether it is up. */
bool rig_launch(const char *const *arguments);
void rig_start(const char *const *arguments); /* launches and connects */
int rig_await_exit(void);
void rig_stop(void); /* as the launcher does; the ioserver must exit with 0 */

/* What the ioserver has written to standard error, valid until the next call. */
const char *rig_log(void);
int rig_log_lines(void);

/* Of the ioserver's mappings, those with `words` in their name. */
int rig_count_mappings(const char *words);

/* A file in which every eight bytes tell their place and the `seed`, so none passes for another. */
void make_model(const char *path, uint64_t size_bytes, uint64_t seed);
void assert_model_bytes(const uint8_t *data, uint64_t offset, uint64_t size_bytes, uint64_t seed);

int new_region(struct io_region *region, size_t size_bytes, bool writable);
int read_now(const struct io_region *region, uint32_t source, uint64_t offset, uint64_t size_bytes);

/* Reads all of the source with the `method`, and compares it with make_model's. */
void assert_source(uint32_t source, const char *method, uint64_t seed);

/* For `prepare`. */
bool become_nobody(void);
bool enter_private_mounts(void);

#endif
