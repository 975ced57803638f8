/* What only the CPU back end has: its threads, and memory that is the host's. */
#include <ftw.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "gpuworker/backend/cpu_cores.h"
#include "kernels/cpu/ops.h"
#include "tests/kernels/matmul_case.h"
#include "tests/kernels/suite.h"

static void count_visits(const void *job, uint32_t begin, uint32_t end) {
    int *const *visits = job;
    for (uint32_t i = begin; i < end; i++) (*visits)[i]++;
}

/* Pauses let the threads fall asleep, so that waking them is tried too. */
static void a_crowded_pool_does_each_item_once(void **state) {
    enum { MAX_ITEMS = 300 };
    struct rig *rig = *state;
    struct pool *pool = pool_new(24, &rig->err);
    int *visits = xcalloc(MAX_ITEMS, sizeof *visits), n_wrong = 0;
    for (uint32_t round = 0; round < 5000; round++) {
        uint32_t n_items = round * 7 % MAX_ITEMS;
        pool_run(pool, n_items, count_visits, &visits);
        for (uint32_t i = 0; i < MAX_ITEMS; i++) n_wrong += visits[i] != (i < n_items);
        memset(visits, 0, MAX_ITEMS * sizeof *visits);
        if (round % 250 == 0) usleep(1000);
    }
    free(visits);
    pool_free(pool);
    assert_int_equal(n_wrong, 0);
}

static void wait_for_all(const void *job, uint32_t begin, uint32_t end) {
    atomic_uint *const *n_missing = job;
    **n_missing -= end - begin;
    while (**n_missing) usleep(100);
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

/* The job ends only if all four threads take part. */
static void an_idle_pool_sleeps_and_wakes(void **state) {
    struct rig *rig = *state;
    struct pool *pool = pool_new(4, &rig->err);
    alarm(60);
    for (int round = 0; round < 2; round++) {
        atomic_uint n_missing = 4, *job = &n_missing;
        pool_run(pool, 4, wait_for_all, &job);
        double before = cpu_seconds();
        usleep(100000);
        assert_true(cpu_seconds() - before < 0.02);
    }
    alarm(0);
    pool_free(pool);
}

static void too_many_threads_are_refused(void **state) {
    struct rig *rig = *state;
    assert_null(backend_cpu_open(100000, &rig->err));
    assert_string_equal(rig->err.text, "cannot use 100000 threads: the limit is 1024");
}

static void write_file(const char *root, const char *name, const char *text) {
    char *path = xasprintf("%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    free(path);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static unsigned count_beside(const char *root, unsigned cpu_bits, unsigned n_other_threads) {
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int cpu = 0; cpu < 32; cpu++)
        if (cpu_bits >> cpu & 1) CPU_SET(cpu, &allowed);
    return cores_count(root, &allowed, n_other_threads);
}

static unsigned count_among(const char *root, unsigned cpu_bits) {
    return count_beside(root, cpu_bits, 0);
}

static void threads_follow_cores_and_quotas(void **state) {
    (void)state;
    char root[] = "/tmp/ntx-cores-XXXXXX";
    assert_non_null(mkdtemp(root));
    assert_int_equal(count_among(root, 0xffff), 16);

    for (int cpu = 0; cpu < 16; cpu++) {
        char name[80], siblings[16];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        snprintf(siblings, sizeof siblings, "%d,%d\n", cpu % 8, cpu % 8 + 8);
        write_file(root, name, siblings);
    }
    assert_int_equal(count_among(root, 0xffff), 8);
    assert_int_equal(count_among(root, 0xff00), 8);
    assert_int_equal(count_among(root, 0x0303), 2);
    assert_int_equal(count_beside(root, 0xffff, 1), 8);
    assert_int_equal(count_beside(root, 0x00ff, 1), 7);

    write_file(root, "sys/devices/cpu_atom/cpus", "16-29,31\n");
    assert_int_equal(count_among(root, 0xffffffff), 9);
    assert_int_equal(count_among(root, 0x000f0000), 4);

    write_file(root, "proc/self/mountinfo",
               "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
               "31 30 0:27 /box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
    write_file(root, "proc/self/cgroup", "0::/slice/unit\n");
    write_file(root, "sys/fs/cgroup/slice/unit/cpu.max", "max 100000\n");
    assert_int_equal(count_among(root, 0xffff), 8);
    write_file(root, "sys/fs/cgroup/slice/cpu.max", "450000 100000\n");
    assert_int_equal(count_among(root, 0xffff), 4);
    assert_int_equal(count_beside(root, 0xffff, 1), 3);
    assert_int_equal(count_among(root, 0x0007), 3);

    write_file(root, "proc/self/cgroup", "5:memory:/box\nnonsense\n4:cpu,cpuacct:/box\n");
    write_file(root, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    write_file(root, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(count_among(root, 0xffff), 8);
    write_file(root, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "20000\n");
    assert_int_equal(count_among(root, 0xffff), 1);
    assert_int_equal(nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
}

static bool is_readable(const void *address) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    bool readable = write(ends[1], address, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return readable;
}

static void unmapped_memory_is_gone(void **state) {
    struct rig *rig = *state;
    struct backend *b = rig->backend;
    char *device = RIG_NEW(rig, reserve, b->page_bytes);
    assert_false(is_readable(device));
    RIG_DO(rig, map, device, b->page_bytes);
    *device = 1;
    assert_true(is_readable(device));
    b->ops->unmap(b, device, b->page_bytes);
    assert_false(is_readable(device));

    unsigned char resident;
    assert_int_equal(mincore(device, b->page_bytes, &resident), 0);
    assert_false(resident & 1);
    b->ops->unreserve(b, device, b->page_bytes);
}

/* They end at the last byte of a mapping, so they also start at odd places. */
static void weights_need_no_alignment_or_padding(void **state) {
    struct rig *rig = *state;
    struct backend *b = rig->backend;
    char *device = RIG_NEW(rig, reserve, 2 * MIB);
    RIG_DO(rig, map, device, MIB);
    foreach (type, matmul_types)
        for (uint32_t n_tokens = 1; n_tokens <= 2; n_tokens++) {
            struct matmul_spec spec = matmul_spec_of(*type, KERN_STORE, n_tokens, 5, 264);
            struct matmul_case *c = matmul_case_new(&spec);
            struct kern_matmul op = matmul_case_place(c, rig);
            size_t size = quant_bytes(*type, (size_t)op.w[0].n_rows * op.n_cols);
            op.w[0].data = memcpy(device + MIB - size, op.w[0].data, size);
            RIG_DO(rig, matmul, &op);
            bool passed = matmul_case_check(c, rig, &op);
            suite_count(rig_clear(rig) && passed, matmul_case_name(c));
            matmul_case_free(c);
        }
    b->ops->unmap(b, device, MIB);
    b->ops->unreserve(b, device, 2 * MIB);
    suite_finish();
}

/* Kernels add products in 16 bits while they fit, which random weights never put to the test. Row r
 * is byte r throughout, but for its scales, and each activation is 127 with its weight's sign. */
static void the_largest_products_do_not_overflow(void **state) {
    enum { N = 256 };
    struct rig *rig = *state;
    uint64_t seed = 1;
    foreach (type, matmul_types) {
        struct matmul_spec spec = matmul_spec_of(*type, KERN_STORE, 1, N, N);
        struct matmul_case *c = matmul_case_new(&spec);
        struct kern_matmul op = matmul_case_place(c, rig);
        size_t row_bytes = quant_bytes(*type, N), block_bytes = quant_info(*type)->block_bytes;
        uint8_t *rows = (uint8_t *)op.w[0].data;
        for (size_t at = 0; at < N * row_bytes; at += block_bytes)
            matmul_random_scales(*type, memset(rows + at, (int)(at / row_bytes), block_bytes),
                                 &seed);

        struct verdict verdict = {0};
        for (size_t r = 0; r < N; r++) {
            float weights[N];
            double sum = 0;
            quant_decode(*type, rows + r * row_bytes, weights, N);
            for (size_t i = 0; i < N; i++) {
                ((float *)op.x)[i] = copysignf(1, weights[i]);
                sum += fabsf(weights[i]);
            }
            op.w[0] = (struct kern_matrix){rows + r * row_bytes, *type, 1};
            RIG_DO(rig, matmul, &op);
            /* Weights are below 1, so their terms add up to less than N. */
            verdict_add(&verdict, r, op.y[0][0], sum, N * RIG_CPU_ROUNDING);
        }
        bool passed = verdict_passes(&verdict, "y", N);
        suite_count(rig_clear(rig) && passed, matmul_case_name(c));
        matmul_case_free(c);
    }
    suite_finish();
}

static void avx512_gives_the_bits_of_avx2(void **state) {
    struct rig *rig = *state;
    if (!isa_avx512()) skip();
    struct pool *pool = pool_new(2, &rig->err);
    foreach (type, matmul_types)
        for (uint32_t n_tokens = 1; n_tokens < 40; n_tokens += 11) {
            struct matmul_spec spec = matmul_spec_of(*type, KERN_STORE, n_tokens, 77, 800);
            spec.input = INPUT_NORMAL;
            struct matmul_case *c = matmul_case_new(&spec);
            struct kern_matmul narrow = matmul_case_place(c, rig), wide = matmul_case_place(c, rig);
            cpu_matmul(&(struct cpu){isa_avx2(), pool}, &narrow);
            cpu_matmul(&(struct cpu){isa_avx512(), pool}, &wide);
            bool passed =
                same_bits("y", wide.y[0], narrow.y[0], (size_t)n_tokens * spec.w[0].n_rows);
            suite_count(rig_clear(rig) && passed, matmul_case_name(c));
            matmul_case_free(c);
        }
    pool_free(pool);
    suite_finish();
}

/* Rounding to 8 bits could turn a broken model's NaN into plausible numbers. */
static void a_nan_reaches_its_own_token_only(void **state) {
    struct rig *rig = *state;
    foreach (type, matmul_types) {
        struct matmul_spec spec = matmul_spec_of(*type, KERN_SWIGLU, 2, 1, 256);
        struct matmul_case *c = matmul_case_new(&spec);
        struct kern_matmul op = matmul_case_place(c, rig);
        ((float *)op.x)[77] = NAN;
        RIG_DO(rig, matmul, &op);
        bool passed = isnan(op.y[0][0]) && isfinite(op.y[0][1]);
        suite_count(rig_clear(rig) && passed, matmul_case_name(c));
        matmul_case_free(c);
    }
    suite_finish();
}

/* The suite's own test: even a GPU's tolerance shows one wrong nibble in a row of 4,096. */
static void the_reference_notices_one_wrong_weight(void **state) {
    struct rig lenient = *(struct rig *)*state;
    lenient.rounding = RIG_GPU_ROUNDING;
    struct matmul_spec spec = matmul_spec_of(QUANT_Q4_0, KERN_STORE, 3, 1, 4096);
    struct matmul_case *c = matmul_case_new(&spec);
    struct kern_matmul op = matmul_case_place(c, &lenient);
    ((struct block_q4_0 *)op.w[0].data)[100].q[3] ^= 8;
    RIG_DO(&lenient, matmul, &op);
    assert_false(matmul_case_check(c, &lenient, &op));
    assert_true(rig_clear(&lenient));
    matmul_case_free(c);
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crowded_pool_does_each_item_once),
        cmocka_unit_test(an_idle_pool_sleeps_and_wakes),
        cmocka_unit_test(too_many_threads_are_refused),
        cmocka_unit_test(threads_follow_cores_and_quotas),
        cmocka_unit_test(unmapped_memory_is_gone),
        cmocka_unit_test(weights_need_no_alignment_or_padding),
        cmocka_unit_test(the_largest_products_do_not_overflow),
        cmocka_unit_test(avx512_gives_the_bits_of_avx2),
        cmocka_unit_test(a_nan_reaches_its_own_token_only),
        cmocka_unit_test(the_reference_notices_one_wrong_weight),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
