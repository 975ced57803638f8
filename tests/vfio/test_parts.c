/* The parts of the NVMe driver that need no drive. */
#include <errno.h>
#include <signal.h>
#include <string.h>

#include "ioserver/nvme/iova.h"
#include "ioserver/nvme/pair.h"
#include "ioserver/nvme/pci.h"
#include "ioserver/nvme/prp.h"
#include "shared/util.h"
#include "tests/io/check.h"

static struct pair_memory memory;
static uint32_t doorbells[2];

static struct pair new_pair(enum pair_id id, uint32_t n_entries) {
    struct pair pair = {.id = id,
                        .n_entries = n_entries,
                        .memory = &memory,
                        .doorbells = (uint8_t *)doorbells,
                        .stride_bytes = sizeof *doorbells};
    pair_clear(&pair);
    return pair;
}

static jmp_buf refusal;

static void on_abort(int number) {
    longjmp(refusal, number);
}

static bool is_admitted(enum pair_id id, struct nvme_command command) {
    struct pair pair = new_pair(id, 2);
    sigaction(SIGABRT, &(struct sigaction){.sa_handler = on_abort, .sa_flags = SA_NODEFER}, NULL);
    if (!setjmp(refusal)) pair_push(&pair, &command);
    signal(SIGABRT, SIG_DFL);
    return memory.commands[0].id == command.id;
}

TEST(no_command_that_could_change_the_drive_reaches_a_queue) {
    static const uint8_t set_up[] = {0x00, 0x01, 0x04, 0x05, 0x06};
    for (int opcode = 0; opcode <= UINT8_MAX; opcode++) {
        struct nvme_command command = {.opcode = (uint8_t)opcode, .id = 1};
        assert_int_equal(is_admitted(PAIR_IO, command), opcode == 0x02);
        assert_int_equal(is_admitted(PAIR_ADMIN, command), !!memchr(set_up, opcode, sizeof set_up));
    }
    for (uint32_t feature = 0; feature <= UINT8_MAX; feature++) {
        struct nvme_command command = {.opcode = 0x09, .id = 1, .dword10 = feature};
        assert_int_equal(is_admitted(PAIR_ADMIN, command), feature == 7);
        command.dword10 |= UINT32_C(1) << 31; /* to be kept when the power goes */
        assert_false(is_admitted(PAIR_ADMIN, command));
    }
}

TEST(a_completion_is_taken_once_on_every_lap) {
    enum { N_ENTRIES = 3 };
    struct pair pair = new_pair(PAIR_IO, N_ENTRIES);
    struct nvme_completion completion;
    for (int n = 0; n < 4 * N_ENTRIES; n++) {
        pair_push(&pair, &(struct nvme_command){.opcode = NVME_IO_READ});
        assert_false(pair_pop(&pair, &completion));
        memory.completions[n % N_ENTRIES] =
            (struct nvme_completion){.id = n, .status = n / N_ENTRIES % 2 == 0};
        assert_true(pair_pop(&pair, &completion));
        assert_int_equal(completion.id, n);
        pair_ring(&pair);
        assert_int_equal(doorbells[0], (n + 1) % N_ENTRIES);
        assert_int_equal(doorbells[1], (n + 1) % N_ENTRIES);
    }
}

/* Follows the list as a drive does. */
static void check_list(uint32_t n_pages, uint32_t size_bytes) {
    const uint64_t data = 5 * GIB, list_address = 9 * GIB;
    size_t n_entries = PRP_LIST_ENTRIES((size_t)n_pages * NVME_PAGE_BYTES);
    uint64_t prp[2], *list = test_malloc(n_entries * sizeof *list); /* notices an overrun */
    prp_describe(prp, data, size_bytes, list, list_address);
    assert_int_equal(prp[0], data);
    uint64_t at = prp[1];
    for (uint64_t page = 1; page < n_pages; page++, at += 8) {
        if (at % 4096 == 4088 && page < n_pages - 1) at = list[(at - list_address) / 8];
        assert_int_equal(list[(at - list_address) / 8], data + page * 4096);
    }
    assert_true(list_address + n_entries * 8 - at < 4096);
    test_free(list);
}

TEST(a_list_names_each_page_and_links_only_where_it_must) {
    uint64_t prp[2];
    prp_describe(prp, 8192, 512, NULL, 0);
    assert_true(prp[0] == 8192 && prp[1] == 0);
    prp_describe(prp, 8192, 4096 + 512, NULL, 0);
    assert_true(prp[0] == 8192 && prp[1] == 8192 + 4096);
    for (uint32_t n_pages = 3; n_pages < 1600; n_pages++)
        check_list(n_pages, n_pages * 4096 - n_pages % 8 * 512);
}

TEST(addresses_never_overlap_and_all_come_back) {
    enum { END = 200, N_HELD = 24 };
    struct iova_space space = {.start = 3, .end = END};
    struct iova_extent held[N_HELD] = {0};
    bool is_taken[END] = {0};
    unsigned short seed[3] = {1};
    int n_refused = 0;
    for (int round = 0; round < 20000; round++) {
        struct iova_extent *extent = &held[nrand48(seed) % N_HELD];
        if (extent->start) iova_give_back(&space, extent->start);
        memset(is_taken + extent->start, false, extent->end - extent->start);

        uint64_t size = 1 + nrand48(seed) % 16, alignment = 1 << nrand48(seed) % 4;
        uint64_t lowest = round_up(space.start, alignment);
        while (lowest + size <= END && memchr(is_taken + lowest, true, size)) lowest += alignment;
        *extent = lowest + size <= END ? (struct iova_extent){lowest, lowest + size}
                                       : (struct iova_extent){0};
        assert_int_equal(iova_take(&space, size, alignment), extent->start);
        memset(is_taken + extent->start, true, extent->end - extent->start);
        n_refused += !extent->start;
    }
    assert_true(n_refused > 0);
    iova_fini(&space);
}

TEST(a_pci_address_is_written_as_linux_writes_it) {
    static const char *const good[][2] = {{"0000:01:00.0", "0000:01:00.0"},
                                          {"A1:1F.7", "0000:a1:1f.7"},
                                          {"1:0.0", "0000:01:00.0"},
                                          {"10000:e1:00.0", "10000:e1:00.0"}};
    static const char *const bad[] = {"",         "nvme0n1",  "01:00",      "01:20.0",
                                      "01:00.8",  "001:00.0", "01:00.0/..", ":01:00.0",
                                      " 01:00.0", "0x1:00.0", "-1:00.0",    "0:0:0:0.0"};
    struct pci_address address;
    for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
        assert_ok(pci_parse(good[i][0], &address, &error) == 0);
        assert_string_equal(address.text, good[i][1]);
    }
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        assert_error(pci_parse(bad[i], &address, &error) < 0, EINVAL, "is not a PCI address");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_command_that_could_change_the_drive_reaches_a_queue),
        cmocka_unit_test(a_completion_is_taken_once_on_every_lap),
        cmocka_unit_test(a_list_names_each_page_and_links_only_where_it_must),
        cmocka_unit_test(addresses_never_overlap_and_all_come_back),
        cmocka_unit_test(a_pci_address_is_written_as_linux_writes_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
