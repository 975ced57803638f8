/* What `ntx tokenize` cannot show; test_tokenize.py has the rest. */
#include "frontend/text/tokenizer/tokenizer.h"

#include "shared/util.h"
#include "tests/text/check.h"
#include "tests/text/header.h"

enum { UNK, BOS, EOS, LEAD_BYTE, SPACE, A, SPACE_A, TOOL, EOT, EOM, TURN, SPARE, N_TOKENS };

static int set_up(void **state) {
    static const char *const spellings[N_TOKENS] = {
        "<unk>", "<s>",   "</s>",       "<0xE6>",     "▁",      "a",
        "▁a",    "<a▁b>", "<|eot_id|>", "<|eom_id|>", "<turn>", "<spare>",
    };
    /* <|eom_id|> is mistyped as a normal token, as converters have done. */
    static const int32_t types[N_TOKENS] = {2, 3, 3, 6, 1, 1, 1, 4, 3, 1, 3, 5};
    struct header header = {0};
    header_add_string(&header, "tokenizer.ggml.model", "llama");
    header_add_strings(&header, "tokenizer.ggml.tokens", spellings, N_TOKENS);
    header_add_i32s(&header, "tokenizer.ggml.token_type", types, N_TOKENS);
    header_add_i32(&header, "tokenizer.ggml.eot_token_id", TURN);
    struct gguf *gguf = header_finish(&header);
    struct err err;
    *state = tokenizer_new(gguf, &err);
    gguf_free(gguf);
    return *state ? 0 : -1;
}

static int tear_down(void **state) {
    tokenizer_free(*state);
    return 0;
}

static void check_ids(const struct tokenizer *tokenizer, const char *text, unsigned flags,
                      const int32_t *ids, size_t size) {
    struct tokens tokens = {0};
    struct err err;
    assert_int_equal(tokenizer_encode(tokenizer, text, strlen(text), flags, &tokens, &err), 0);
    assert_int_equal(tokens.count, size / sizeof *ids);
    assert_memory_equal(tokens.ids, ids, size);
    tokens_fini(&tokens);
}

#define assert_ids(tokenizer, text, flags, ...)                                                    \
    check_ids(tokenizer, text, flags, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}))

static void a_prompt_has_exactly_one_bos(void **state) {
    unsigned plain = TOKENIZE_ADD_BOS | TOKENIZE_PARSE_SPECIAL;
    unsigned prompt = plain | TOKENIZE_SINGLE_BOS;
    assert_ids(*state, "", prompt, BOS);
    assert_ids(*state, "a", prompt, BOS, SPACE_A);
    assert_ids(*state, "<s>a", prompt, BOS, SPACE_A);
    assert_ids(*state, "a<s>", prompt, BOS, SPACE_A, BOS);
    assert_ids(*state, "<s>a", plain, BOS, BOS, SPACE_A);
}

static void end_tokens_are_found_by_key_and_by_spelling(void **state) {
    for (int32_t token = TOKEN_NONE; token <= N_TOKENS; token++)
        assert_int_equal(tokenizer_is_end(*state, token),
                         token == EOS || token == EOT || token == EOM || token == TURN);
    assert_int_equal(tokenizer_end_tokens(*state)->count, 4);
}

static void pieces_follow_the_type_of_the_token(void **state) {
    assert_span(tokenizer_piece(*state, SPACE_A), BYTES(" a"));
    assert_span(tokenizer_piece(*state, LEAD_BYTE), BYTES("\xE6"));
    assert_span(tokenizer_piece(*state, TOOL), BYTES("<a▁b>"));
    assert_span(tokenizer_spelling(*state, SPACE_A), BYTES(" a"));
    assert_span(tokenizer_spelling(*state, BOS), BYTES("<s>"));
    const int32_t silent[] = {UNK, BOS, EOM, SPARE, N_TOKENS, TOKEN_NONE, INT32_MAX};
    for (size_t i = 0; i < ARRAY_SIZE(silent); i++)
        assert_span(tokenizer_piece(*state, silent[i]), BYTES(""));
}

static void encoding_appends_and_a_failure_changes_nothing(void **state) {
    struct tokens tokens = {0};
    struct err err;
    tokens_push(&tokens, EOT);
    assert_int_equal(tokenizer_encode(*state, "a", 1, 0, &tokens, &err), 0);
    assert_int_equal(tokenizer_encode(*state, "a z", 3, TOKENIZE_ADD_BOS, &tokens, &err), -1);
    assert_says(&err, "0x7A");
    assert_int_equal(tokens.count, 2);
    assert_memory_equal(tokens.ids, ((int32_t[]){EOT, SPACE_A}), 2 * sizeof(int32_t));
    tokens_fini(&tokens);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_has_exactly_one_bos),
        cmocka_unit_test(end_tokens_are_found_by_key_and_by_spelling),
        cmocka_unit_test(pieces_follow_the_type_of_the_token),
        cmocka_unit_test(encoding_appends_and_a_failure_changes_nothing),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
