#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>

#include "shared/ipc/ring.h"
#include "tests/io/check.h"

static struct ring_memory memory;
static struct ring writer, reader;
static uint32_t flags;

static void start_at(uint32_t index) {
    memory.head = memory.tail = index;
    writer = reader = (struct ring){&memory, index};
}

TEST(holds_exactly_its_slots_in_order_while_the_indices_wrap) {
    start_at(UINT32_MAX - 10);
    for (uint32_t i = 0; i < RING_SLOTS; i++) {
        assert_true(ring_has_room(&writer));
        ring_push(&writer, &i, sizeof i, ~i);
    }
    assert_false(ring_has_room(&writer));
    uint32_t value;
    for (uint32_t i = 0; i < RING_SLOTS; i++) {
        assert_int_equal(ring_pop(&reader, &value, sizeof value, &flags, &error), 1);
        assert_int_equal(value, i);
        assert_int_equal(flags, ~i);
        assert_true(ring_has_room(&writer));
    }
    assert_int_equal(ring_pop(&reader, &value, sizeof value, &flags, &error), 0);
}

TEST(cuts_or_zero_fills_to_the_size_asked_for) {
    start_at(0);
    ring_push(&writer, "abcdef", 6, 0);
    ring_push(&writer, "x", 1, 0);
    char text[] = "......";
    assert_int_equal(ring_pop(&reader, text, 4, &flags, &error), 1);
    assert_string_equal(text, "abcd..");
    assert_int_equal(ring_pop(&reader, text, 4, &flags, &error), 1);
    assert_memory_equal(text, "x\0\0\0..", 6);
}

TEST(refuses_impossible_indices_and_sizes) {
    char byte;
    start_at(5);
    memory.tail = 5 + RING_SLOTS + 1;
    assert_error(ring_pop(&reader, &byte, 1, &flags, &error) < 0, EPROTO, "257 messages");
    memory.tail = 4;
    assert_error(ring_pop(&reader, &byte, 1, &flags, &error) < 0, EPROTO, "messages");
    memory.tail = 6;
    memory.slots[5].size = RING_MESSAGE_BYTES + 1;
    assert_error(ring_pop(&reader, &byte, 1, &flags, &error) < 0, EPROTO, "1281 bytes");
    memory.head = 6;
    assert_false(ring_has_room(&writer));
}

enum { N_MESSAGES = 50000 };

static size_t compose(uint32_t number, uint8_t message[RING_MESSAGE_BYTES]) {
    size_t size = number % (RING_MESSAGE_BYTES + 1);
    memset(message, 0, RING_MESSAGE_BYTES);
    memset(message, (uint8_t)number, size);
    return size;
}

static void *write_all(void *unused) {
    uint8_t message[RING_MESSAGE_BYTES];
    for (uint32_t i = 0; i < N_MESSAGES; i++) {
        while (!ring_has_room(&writer)) sched_yield();
        ring_push(&writer, message, compose(i, message), i);
    }
    return unused;
}

/* Under -fsanitize=thread this also checks the orderings. */
TEST(carries_whole_messages_between_threads) {
    start_at(0);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, write_all, NULL), 0);
    uint8_t message[RING_MESSAGE_BYTES], expected[RING_MESSAGE_BYTES];
    for (uint32_t i = 0; i < N_MESSAGES; i++) {
        while (ring_pop(&reader, message, sizeof message, &flags, &error) == 0) sched_yield();
        compose(i, expected);
        assert_int_equal(flags, i);
        assert_int_equal(memcmp(message, expected, sizeof message), 0);
    }
    pthread_join(thread, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(holds_exactly_its_slots_in_order_while_the_indices_wrap),
        cmocka_unit_test(cuts_or_zero_fills_to_the_size_asked_for),
        cmocka_unit_test(refuses_impossible_indices_and_sizes),
        cmocka_unit_test(carries_whole_messages_between_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
