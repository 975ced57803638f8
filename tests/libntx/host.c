/* A program that uses libntx.so. Its arguments are three models of tests/chat/models.py: one that
 * greets, which is also up, one that thinks first, and one that never ends. */
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "frontend/libntx/ntx.h"

enum { BOS = 1, EOS = 2, CONTEXT = 256, VOCABULARY = 320 };

static const char *greeter, *thinker, *rambler;
static struct ntx *ntx;

struct heard {
    char text[4096], reasoning[64];
    int32_t tokens[CONTEXT];
    size_t n_tokens, stop_after;
};

static int hear(void *context, const struct ntx_chunk *chunk) {
    struct heard *heard = context;
    char *text = chunk->is_reasoning ? heard->reasoning : heard->text;
    assert_int_equal(chunk->text[chunk->size], '\0');
    memcpy(text + strlen(text), chunk->text, chunk->size);
    if (chunk->token >= 0) heard->tokens[heard->n_tokens++] = chunk->token;
    return heard->n_tokens == heard->stop_after;
}

static void assert_fails(int status, int expected, const char *words) {
    assert_int_equal(status, expected);
    if (!strstr(ntx_error_message(ntx), words)) fail_msg("it says: %s", ntx_error_message(ntx));
}

static void start(const char *model, const char *context) {
    const char *options[] = {"-c", context, "--threads", "1", NULL};
    assert_int_equal(ntx_start(ntx, model, options), NTX_OK);
}

static struct ntx_params greedy(int64_t max_tokens) {
    struct ntx_params params;
    assert_int_equal(ntx_default_params(ntx, &params, sizeof params), NTX_OK);
    params.temperature = 0;
    params.max_tokens = max_tokens;
    return params;
}

static void tokens_go_there_and_back(void **state) {
    (void)state;
    assert_int_equal(ntx_connect(ntx, NULL), NTX_OK);
    assert_int_equal(ntx_vocabulary_size(ntx), VOCABULARY);
    const int32_t *tokens;
    const char *text;
    size_t count, size;
    assert_int_equal(
        ntx_tokenize(ntx, "</s>", 4, NTX_ADD_BOS | NTX_CONTROL_TOKENS, &tokens, &count), NTX_OK);
    assert_int_equal(count, 2);
    assert_memory_equal(tokens, ((int32_t[]){BOS, EOS}), 2 * sizeof *tokens);
    assert_int_equal(ntx_detokenize(ntx, tokens, count, NTX_CONTROL_TOKENS, &text, NULL), NTX_OK);
    assert_string_equal(text, "<s></s>");

    static const char plain[] = " the \0é</s>"; /* this vocabulary adds the first space */
    assert_int_equal(ntx_tokenize(ntx, plain + 1, sizeof plain - 2, 0, &tokens, &count), NTX_OK);
    assert_int_equal(ntx_detokenize(ntx, tokens, count, 0, &text, &size), NTX_OK);
    assert_int_equal(size, sizeof plain - 1);
    assert_memory_equal(text, plain, sizeof plain);
}

static void text_tokens_and_messages_all_generate(void **state) {
    (void)state;
    assert_int_equal(ntx_connect(ntx, getenv("NTX_RUN_DIR")), NTX_OK);
    const char *prompt = "[user]a long enough question</s>[assistant]";
    struct heard heard = {0};
    assert_int_equal(ntx_generate(ntx, prompt, NULL, hear, &heard), NTX_OK);
    assert_string_equal(heard.text, "Hello there.");
    assert_int_equal(heard.n_tokens, 3);
    assert_int_equal(heard.tokens[2], EOS);
    const struct ntx_result *result = ntx_last_result(ntx);
    assert_int_equal(result->finish, NTX_FINISH_STOP);
    assert_int_equal(result->n_generated, 3);
    size_t n_prompt = result->n_prompt;

    struct ntx_message message = {"user", "a long enough question"};
    assert_int_equal(ntx_chat(ntx, &message, 1, NULL, NULL, NULL), NTX_OK);
    result = ntx_last_result(ntx);
    assert_string_equal(result->text, "Hello there.");
    assert_int_equal(result->n_prompt, n_prompt);
    assert_int_equal(result->n_cached, n_prompt - 1);

    assert_int_equal(ntx_generate_tokens(ntx, heard.tokens, 1, NULL, NULL, NULL), NTX_OK);
    assert_string_equal(ntx_last_result(ntx)->text, " there.");
}

static void reasoning_is_marked_and_every_token_comes(void **state) {
    (void)state;
    start(thinker, "256");
    struct heard heard = {0};
    assert_int_equal(ntx_chat(ntx, &(struct ntx_message){"user", "hi"}, 1, NULL, hear, &heard), 0);
    assert_string_equal(heard.reasoning, "Let me see.");
    assert_string_equal(heard.text, "Fine");
    assert_string_equal(ntx_last_result(ntx)->text, "Fine");
    assert_int_equal(heard.n_tokens, 6);
}

static void assert_ends(const struct ntx_params *params, size_t stop_after, const char *text,
                        int finish) {
    struct heard heard = {.stop_after = stop_after};
    assert_int_equal(ntx_generate(ntx, "a", params, hear, &heard), NTX_OK);
    if (text) assert_string_equal(heard.text, text);
    assert_string_equal(ntx_last_result(ntx)->text, heard.text);
    assert_int_equal(ntx_last_result(ntx)->finish, finish);
}

static void each_ending_is_named(void **state) {
    (void)state;
    start(rambler, "256");
    assert_int_equal(ntx_context_size(ntx), CONTEXT);
    struct ntx_params params = greedy(3);
    assert_ends(&params, 0, " tick tock tick", NTX_FINISH_MAX_TOKENS);
    assert_ends(&params, 2, " tick tock", NTX_FINISH_CALLBACK);
    params.stops = (const char *[]){"k to", NULL};
    assert_ends(&params, 0, " tic", NTX_FINISH_STOP);
    params.max_tokens = 1; /* while the "k" is held back */
    assert_ends(&params, 0, " tick", NTX_FINISH_MAX_TOKENS);
    params = greedy(-1);
    assert_ends(&params, 0, NULL, NTX_FINISH_CONTEXT_FULL);
    assert_int_equal(ntx_last_result(ntx)->n_prompt + ntx_last_result(ntx)->n_generated, CONTEXT);
}

static void sample(int64_t seed, struct heard *heard) {
    struct ntx_params params = greedy(24);
    params.temperature = 100;
    params.seed = seed;
    params.ignore_eos = 1;
    assert_int_equal(ntx_generate(ntx, "a", &params, hear, heard), NTX_OK);
    assert_int_equal(heard->n_tokens, 24);
}

static void a_seed_repeats_an_answer(void **state) {
    (void)state;
    assert_int_equal(ntx_connect(ntx, NULL), NTX_OK);
    struct heard heard[4] = {0};
    for (int i = 0; i < 4; i++) sample(i < 2 ? 7 : -1, &heard[i]);
    assert_memory_equal(heard[0].tokens, heard[1].tokens, sizeof heard->tokens);
    assert_memory_not_equal(heard[2].tokens, heard[3].tokens, sizeof heard->tokens);
}

static void speculation_saves_passes_and_can_be_turned_off(void **state) {
    (void)state;
    start(rambler, "256");
    struct ntx_params params = greedy(12);
    const char *text = " tick tock tick tock tick tock tick tock tick tock tick tock";
    params.speculation = NTX_SPECULATE_LOOKUP;
    params.draft_nodes = 8;
    assert_ends(&params, 0, text, NTX_FINISH_MAX_TOKENS);
    assert_in_range(ntx_last_result(ntx)->n_decode_passes, 1, 8);
    params.speculation = NTX_SPECULATE_NEVER;
    assert_ends(&params, 0, text, NTX_FINISH_MAX_TOKENS);
    assert_int_equal(ntx_last_result(ntx)->n_decode_passes, 11);

    params.draft_nodes = 1;
    assert_fails(ntx_generate(ntx, "a", &params, NULL, NULL), NTX_ERROR_INVALID, "draft_nodes");
    params.size = offsetof(struct ntx_params, speculation); /* as in an older program */
    assert_ends(&params, 0, text, NTX_FINISH_MAX_TOKENS);
}

static int post(void *semaphore, const struct ntx_chunk *chunk) {
    (void)chunk;
    return sem_post(semaphore);
}

static void *cancel_when_posted(void *semaphore) {
    sem_wait(semaphore);
    ntx_cancel(ntx);
    return NULL;
}

static void cancel_on_signal(int number) {
    (void)number;
    ntx_cancel(ntx); /* NOLINT(bugprone-signal-handler,cert-sig30-c) */
}

static void cancel_every(long interval_us) {
    signal(SIGALRM, cancel_on_signal);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, interval_us}, {0, interval_us}}, NULL);
}

static void a_thread_or_a_signal_cancels_one_call(void **state) {
    (void)state;
    start(rambler, "262144");
    struct ntx_params params = greedy(-1);
    sem_t has_begun;
    pthread_t thread;
    sem_init(&has_begun, 0, 0);
    pthread_create(&thread, NULL, cancel_when_posted, &has_begun);
    assert_fails(ntx_generate(ntx, "a", &params, post, &has_begun), NTX_ERROR_CANCELLED, "cancel");
    pthread_join(thread, NULL);
    assert_memory_equal(ntx_last_result(ntx)->text, " tick", 5);
    assert_int_equal(ntx_last_result(ntx)->finish, NTX_FINISH_NONE);

    cancel_every(20000);
    assert_fails(ntx_generate(ntx, "a", &params, NULL, NULL), NTX_ERROR_CANCELLED, "cancel");
    cancel_every(0);

    ntx_cancel(ntx); /* no call is under way */
    params.max_tokens = 2;
    assert_ends(&params, 0, " tick tock", NTX_FINISH_MAX_TOKENS);
    assert_string_equal(ntx_error_message(ntx), "");
}

static void starting_can_be_cancelled_and_tried_again(void **state) {
    (void)state;
    cancel_every(200); /* far less than three programs take to start */
    int status = ntx_start(ntx, greeter, NULL);
    cancel_every(0);
    assert_fails(status, NTX_ERROR_CANCELLED, "cancel");
    start(greeter, "256");
}

static void failures_to_connect_are_named(void **state) {
    (void)state;
    assert_fails(ntx_generate(ntx, "a", NULL, NULL, NULL), NTX_ERROR_INVALID, "ntx_connect");
    assert_fails(ntx_connect(ntx, "absent"), NTX_ERROR_NOT_UP, "ntx up");
    assert_fails(ntx_start(ntx, "absent.gguf", NULL), NTX_ERROR_FAILED, "absent.gguf");
    assert_fails(ntx_start(ntx, greeter, (const char *[]){"--vram", "lots", NULL}),
                 NTX_ERROR_INVALID, "--vram");
    assert_int_equal(ntx_context_size(ntx), 0);
    assert_int_equal(ntx_connect(ntx, NULL), NTX_OK);
    assert_fails(ntx_start(ntx, greeter, NULL), NTX_ERROR_INVALID, "already");
}

static int generate_again(void *status, const struct ntx_chunk *chunk) {
    (void)chunk;
    *(int *)status = ntx_generate(ntx, "a", NULL, NULL, NULL);
    return 0;
}

static void bad_input_is_named(void **state) {
    (void)state;
    assert_int_equal(ntx_connect(ntx, NULL), NTX_OK);
    int32_t tokens[CONTEXT] = {VOCABULARY};
    assert_fails(ntx_generate_tokens(ntx, tokens, 1, NULL, NULL, NULL), NTX_ERROR_INVALID, "320");
    tokens[0] = BOS;
    assert_fails(ntx_generate_tokens(ntx, tokens, 0, NULL, NULL, NULL), NTX_ERROR_INVALID,
                 "prompt");
    assert_fails(ntx_generate_tokens(ntx, tokens, CONTEXT, NULL, NULL, NULL), NTX_ERROR_TOO_LONG,
                 "256");
    assert_fails(ntx_generate(ntx, "caf\xe9!", NULL, NULL, NULL), NTX_ERROR_INVALID, "UTF-8");
    struct ntx_message messages[] = {{"robot", "a"}, {"user", NULL}};
    assert_fails(ntx_chat(ntx, messages, 1, NULL, NULL, NULL), NTX_ERROR_INVALID, "robot");
    assert_fails(ntx_chat(ntx, messages, 2, NULL, NULL, NULL), NTX_ERROR_INVALID, "messages[1]");

    struct ntx_params params = {0};
    assert_fails(ntx_generate(ntx, "a", &params, NULL, NULL), NTX_ERROR_INVALID, "default_params");
    assert_fails(ntx_default_params(ntx, &params, sizeof params + 8), NTX_ERROR_INVALID, "later");
    params = greedy(1);
    params.top_p = 2;
    assert_fails(ntx_generate(ntx, "a", &params, NULL, NULL), NTX_ERROR_INVALID, "top");

    int inner = NTX_OK;
    assert_int_equal(ntx_generate(ntx, "a", NULL, generate_again, &inner), NTX_OK);
    assert_int_equal(inner, NTX_ERROR_INVALID);
    assert_string_equal(ntx_last_result(ntx)->text, "Hello there.");
}

static void a_fork_neither_stops_the_daemons_nor_keeps_them(void **state) {
    (void)state;
    start(greeter, "256");
    pid_t freer = fork();
    if (freer == 0) {
        ntx_free(ntx);
        _exit(0);
    }
    waitpid(freer, NULL, 0);
    assert_ends(NULL, 0, "Hello there.", NTX_FINISH_STOP);

    pid_t idler = fork();
    if (idler == 0) _exit(pause());
    ntx_free(ntx);
    ntx = NULL;
    kill(idler, SIGKILL);
    waitpid(idler, NULL, 0);
}

static int stop_daemons(void *context, const struct ntx_chunk *chunk) {
    (void)chunk;
    pid_t *program = context;
    if (*program) kill(*program, SIGKILL);
    *program = 0;
    return 0;
}

static void lost_daemons_are_an_error(void **state) {
    (void)state;
    start(rambler, "262144");
    char children[64] = "";
    FILE *file = fopen("/proc/thread-self/children", "r");
    if (!file) skip();
    pid_t program = (pid_t)strtol(fgets(children, sizeof children, file), NULL, 10);
    fclose(file);
    struct ntx_params params = greedy(-1);
    assert_fails(ntx_generate(ntx, "a", &params, stop_daemons, &program), NTX_ERROR_LOST, "ntx-");
    assert_fails(ntx_generate(ntx, "a", &params, NULL, NULL), NTX_ERROR_LOST, "ntx-");
}

static int set_up(void **state) {
    (void)state;
    ntx = ntx_new();
    return ntx ? 0 : -1;
}

/* Fails if a child is left, alive or not. */
static int tear_down(void **state) {
    (void)state;
    ntx_free(ntx);
    return waitpid(-1, NULL, WNOHANG) < 0 ? 0 : -1;
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    greeter = argv[1];
    thinker = argv[2];
    rambler = argv[3];
    const struct CMUnitTest tests[] = {
        TEST(tokens_go_there_and_back),
        TEST(text_tokens_and_messages_all_generate),
        TEST(reasoning_is_marked_and_every_token_comes),
        TEST(each_ending_is_named),
        TEST(a_seed_repeats_an_answer),
        TEST(speculation_saves_passes_and_can_be_turned_off),
        TEST(a_thread_or_a_signal_cancels_one_call),
        TEST(starting_can_be_cancelled_and_tried_again),
        TEST(failures_to_connect_are_named),
        TEST(bad_input_is_named),
        TEST(lost_daemons_are_an_error),
        TEST(a_fork_neither_stops_the_daemons_nor_keeps_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
