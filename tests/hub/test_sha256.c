#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "frontend/hub/sha256.h"
#include "shared/util.h"

static void (*const inits[])(struct sha256 *) = {sha256_init, sha256_init_portable};

/* NIST's examples for FIPS 180. */
static void gives_the_published_digests(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int repeats;
        const char *digest;
    } vectors[] = {
        {"", 1, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
        {"abc", 1, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"},
        {"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 1,
         "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"},
        {"aaaaaaaaaa", 100000, "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(inits); i++) {
        for (size_t v = 0; v < ARRAY_SIZE(vectors); v++) {
            struct sha256 hash;
            inits[i](&hash);
            for (int r = 0; r < vectors[v].repeats; r++)
                sha256_update(&hash, vectors[v].text, strlen(vectors[v].text));
            struct sha256_hex hex = sha256_finish(&hash);
            assert_string_equal(hex.text, vectors[v].digest);
        }
    }
}

static void does_not_depend_on_pieces_or_processor(void **state) {
    (void)state;
    uint8_t bytes[300];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)(i * i * 31 + i);
    for (size_t size = 0; size <= sizeof bytes; size++) {
        struct sha256 hash;
        sha256_init_portable(&hash);
        sha256_update(&hash, bytes, size);
        struct sha256_hex whole = sha256_finish(&hash);
        for (size_t cut = 0; cut <= size; cut++) {
            sha256_init(&hash);
            sha256_update(&hash, bytes, cut);
            sha256_update(&hash, bytes + cut, size - cut);
            struct sha256_hex pieces = sha256_finish(&hash);
            assert_string_equal(pieces.text, whole.text);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_the_published_digests),
        cmocka_unit_test(does_not_depend_on_pieces_or_processor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
