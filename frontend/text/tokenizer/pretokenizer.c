#include "frontend/text/tokenizer/pretokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <errno.h>
#include <pcre2.h>
#include <stdlib.h>

#include "frontend/text/buffer.h"
#include "frontend/text/tokenizer/vocab.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { MAX_STAGES = 6, MAX_NAMES = 14 };

/* Unicode's White_Space. PCRE2's \s differs: it takes U+180E too. */
#define WHITE "\\t-\\r\\x{85}\\p{Z}"
#define SPACE "[" WHITE "]"
#define SYMBOL "[^" WHITE "\\p{L}\\p{N}]"
#define BEFORE_WORD "[^\\r\\n\\p{L}\\p{N}]?"

/* A run of white space leaves its last character to the word that follows. */
#define SPACES SPACE "+(?![^" WHITE "])|" SPACE "+"
#define LINES_OR_SPACES SPACE "*[\\r\\n]+|" SPACES

#define GPT2_WORDS "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?" SYMBOL "+|" SPACES

#define BLOOM_WORDS                                                                                \
    " ?[^" WHITE "()|.,!?\\x{2026}\\x{3002}\\x{FF0C}\\x{3001}\\x{964}\\x{6D4}\\x{60C}]+"

#define CONTRACTION "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"

#define LLAMA3_WORDS(number)                                                                       \
    CONTRACTION "|" BEFORE_WORD "\\p{L}+|" number "| ?" SYMBOL "+[\\r\\n]*|" LINES_OR_SPACES

/* Combining marks, such as the vowel signs of Hindi, stay in their word. */
#define QWEN35_WORDS                                                                               \
    CONTRACTION "|" BEFORE_WORD "[\\p{L}\\p{M}]+|\\p{N}| ?[^" WHITE                                \
                "\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" LINES_OR_SPACES

/* These end a word where a capital follows. They are their makers' own patterns; llama.cpp sees
 * case only in ASCII, and so can give tokens that the model was not trained on. */
#define CASELESS "\\p{Lm}\\p{Lo}\\p{M}"
#define UPPER "[\\p{Lu}\\p{Lt}" CASELESS "]"
#define LOWER "[\\p{Ll}" CASELESS "]"
#define ENDING "(?i:'(?:[stmd]|re|ve|ll))?"
#define CASED_WORDS(upper, lower, ending, number, after_symbols)                                   \
    BEFORE_WORD upper "*" lower "+" ending "|" BEFORE_WORD upper "+" lower "*" ending "|" number   \
                      "| ?" SYMBOL "+" after_symbols "|" LINES_OR_SPACES
#define O200K_WORDS CASED_WORDS(UPPER, LOWER, ENDING, "\\p{N}{1,3}", "[\\r\\n/]*")

/* The script, spelled out: since 10.40, PCRE2's \p{Han} also takes Chinese punctuation. */
#define HAN                                                                                        \
    "\\x{2E80}-\\x{2FD5}\\x{3005}\\x{3007}\\x{3021}-\\x{3029}\\x{3038}-\\x{303B}"                  \
    "\\x{3400}-\\x{4DBF}\\x{4E00}-\\x{9FFF}\\x{F900}-\\x{FAFF}\\x{20000}-\\x{3FFFD}"
#define NOT_WORD_OR_HAN "\\p{C}\\p{N}\\p{P}\\p{S}\\p{Z}" HAN
#define KIMI_WORDS                                                                                 \
    "[" HAN                                                                                        \
    "]+|" CASED_WORDS("[^\\p{Ll}" NOT_WORD_OR_HAN "]", "[^\\p{Lu}\\p{Lt}" NOT_WORD_OR_HAN "]",     \
                      ENDING, "\\p{N}{1,3}", "[\\r\\n]*")

/* The letters with case, less those that Unicode has added since DeepSeek listed them. */
#define DEEPSEEK_LETTER                                                                            \
    "[^\\P{L&}\\x{560}-\\x{588}\\x{10C7}-\\x{10FF}\\x{1C80}-\\x{1C8A}\\x{2D00}-\\x{2D2D}"          \
    "\\x{A790}-\\x{AB68}\\x{10570}-\\x{105BC}\\x{10D50}-\\x{10D85}\\x{16E40}-\\x{1DFFF}]"
#define DEEPSEEK_PUNCTUATION                                                                       \
    "[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]"
#define DEEPSEEK_ASIAN "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"
#define DEEPSEEK3_WORDS                                                                            \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"                       \
    " ?[\\p{P}\\p{S}]+[\\r\\n]*|" LINES_OR_SPACES

/* Each pattern cuts the pieces that the one before it left, at both ends of every match. */
static const struct splitting_rules {
    const char *names[MAX_NAMES];
    const char *patterns[MAX_STAGES];
    struct pretokenizer_traits traits;
} families[] = {
    {
        .names = {"default"},
        .patterns = {"[\\p{P}$+<=>^~|]+", GPT2_WORDS, "\\p{N}+", "[0-9]{3}"},
    },
    {
        .names = {"falcon"},
        .patterns = {"[\\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"},
    },
    {
        .names = {"gpt-2", "phi-2", "gigachat", "mellum", "mpt", "olmo", "trillion", "exaone4",
                  "a.x-4.0", "granite-docling", "jais"},
        .patterns = {GPT2_WORDS},
    },
    {
        .names = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b",
                  "mellum2"},
        .patterns = {"\\p{N}", GPT2_WORDS},
    },
    {
        .names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"},
        .patterns = {LLAMA3_WORDS("\\p{N}{1,3}")},
        .traits = {.whole_words = true, .add_bos = true},
    },
    {
        .names = {"glm4", "glm5"},
        .patterns = {LLAMA3_WORDS("\\p{N}{1,3}")},
        .traits = {.whole_words = true},
    },
    {
        .names = {"dbrx", "smaug-bpe", "chatglm-bpe"},
        .patterns = {LLAMA3_WORDS("\\p{N}{1,3}")},
    },
    {
        .names = {"minicpm5"},
        .patterns = {"\\p{N}{1,3}", LLAMA3_WORDS("\\p{N}+")},
        .traits = {.whole_words = true},
    },
    {
        .names = {"qwen2", "deepseek-r1-qwen", "megrez", "stablelm2", "hunyuan", "kormo", "grok-2",
                  "solar-open", "bailingmoe", "bailingmoe2", "llada-moe", "f2llmv2", "domyn-edge"},
        .patterns = {LLAMA3_WORDS("\\p{N}")},
    },
    {
        .names = {"qwen35"},
        .patterns = {QWEN35_WORDS},
    },
    {
        .names = {"bloom", "poro-chat", "gpt3-finnish"},
        .patterns = {BLOOM_WORDS},
    },
    {
        .names = {"viking"},
        .patterns = {BLOOM_WORDS, "\\p{N}"},
    },
    {
        .names = {"seed-coder"},
        .patterns = {CONTRACTION "|" BEFORE_WORD "\\p{L}+|\\p{N}| ?" SYMBOL "+|" LINES_OR_SPACES},
    },
    {
        .names = {"tekken", "pixtral"},
        .patterns = {CASED_WORDS(UPPER, LOWER, "", "\\p{N}", "[\\r\\n/]*")},
        .traits = {.whole_words = true, .add_bos = true},
    },
    {
        .names = {"gpt-4o", "llama4", "minimax-m2", "kanana2", "talkie"},
        .patterns = {O200K_WORDS},
    },
    {
        .names = {"inkling2"},
        .patterns = {O200K_WORDS},
        .traits = {.whole_words = true},
    },
    {
        .names = {"kimi-k2"},
        .patterns = {KIMI_WORDS},
    },
    {
        .names = {"deepseek-coder"},
        .patterns = {"[\\r\\n]", SPACE "?\\p{L}+", SPACE "?\\p{P}+", DEEPSEEK_ASIAN, "\\p{N}"},
    },
    {
        .names = {"deepseek-llm"},
        .patterns = {"[\\r\\n]", SPACE "?" DEEPSEEK_LETTER "+", SPACE "?" DEEPSEEK_PUNCTUATION "+",
                     "(?<!" SPACE ")" SPACE "++\\z", DEEPSEEK_ASIAN, "\\p{N}+"},
    },
    {
        .names = {"deepseek-v3", "joyai-llm", "hunyuan-dense", "hy_v4"},
        .patterns = {"\\p{N}{1,3}", "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+", DEEPSEEK3_WORDS},
    },
};

struct pretokenizer {
    pcre2_code *stages[MAX_STAGES];
    size_t n_stages;
    pcre2_match_context *limits;
};

/* One call of pretokenizer_split. */
struct splitter {
    const struct pretokenizer *pretokenizer;
    struct span text;
    const char *subject; /* what the patterns see: the text, made valid at the same offsets */
    pcre2_match_data *match;
    pretokenizer_word_fn *take;
    void *context;
};

static const struct splitting_rules *find_family(struct span name, struct err *err) {
    for (const struct splitting_rules *f = families; f < families + ARRAY_SIZE(families); f++)
        for (size_t i = 0; i < MAX_NAMES && f->names[i]; i++)
            if (span_equals(name, span_of(f->names[i]))) return f;
    struct buffer known = {0};
    for (const struct splitting_rules *f = families; f < families + ARRAY_SIZE(families); f++) {
        buffer_append(&known, span_of(f->names[0]));
        buffer_append(&known, span_of(", "));
    }
    err_format(err, ENOTSUP,
               "pre-tokenizer \"%.*s\" is not supported; these are: %.*sand their other names",
               QUOTED(name), (int)known.size, known.data);
    buffer_fini(&known);
    return NULL;
}

static int fail_in_pcre2(int code, struct err *err) {
    PCRE2_UCHAR reason[256];
    pcre2_get_error_message(code, reason, sizeof reason);
    return err_set(err, EINVAL, "cannot cut text into words: PCRE2: %s", (const char *)reason);
}

static int compile(struct pretokenizer *pretokenizer, const struct splitting_rules *family,
                   struct err *err) {
    /* The patterns take linear time, but one long word would exceed the default count of steps. */
    pretokenizer->limits = pcre2_match_context_create(NULL);
    if (!pretokenizer->limits) return fail_in_pcre2(PCRE2_ERROR_NOMEMORY, err);
    pcre2_set_match_limit(pretokenizer->limits, UINT32_MAX);

    for (size_t i = 0; i < MAX_STAGES && family->patterns[i]; i++) {
        int code;
        PCRE2_SIZE offset;
        pcre2_code *stage = pcre2_compile((PCRE2_SPTR)family->patterns[i], PCRE2_ZERO_TERMINATED,
                                          PCRE2_UTF, &code, &offset, NULL);
        if (!stage) return fail_in_pcre2(code, err);
        pcre2_jit_compile(stage, PCRE2_JIT_COMPLETE); /* where this fails, PCRE2 interprets */
        pretokenizer->stages[pretokenizer->n_stages++] = stage;
    }
    return 0;
}

struct pretokenizer *pretokenizer_new(struct span name, struct pretokenizer_traits *traits,
                                      struct err *err) {
    const struct splitting_rules *family = find_family(name, err);
    if (!family) return NULL;
    *traits = family->traits;
    struct pretokenizer *pretokenizer = xcalloc(1, sizeof *pretokenizer);
    if (compile(pretokenizer, family, err) == 0) return pretokenizer;
    pretokenizer_free(pretokenizer);
    return NULL;
}

void pretokenizer_free(struct pretokenizer *pretokenizer) {
    if (!pretokenizer) return;
    for (size_t i = 0; i < pretokenizer->n_stages; i++) pcre2_code_free(pretokenizer->stages[i]);
    pcre2_match_context_free(pretokenizer->limits);
    free(pretokenizer);
}

/* NOLINTNEXTLINE(misc-no-recursion): at most MAX_STAGES deep */
static int split(const struct splitter *splitter, size_t stage, size_t start, size_t end,
                 struct err *err) {
    const struct pretokenizer *pretokenizer = splitter->pretokenizer;
    if (start < end && stage == pretokenizer->n_stages)
        return splitter->take(splitter->context, span_slice(splitter->text, start, end), err);

    while (start < end) {
        int code =
            pcre2_match(pretokenizer->stages[stage], (PCRE2_SPTR)splitter->subject + start,
                        end - start, 0, PCRE2_NO_UTF_CHECK, splitter->match, pretokenizer->limits);
        if (code == PCRE2_ERROR_NOMATCH) return split(splitter, stage + 1, start, end, err);
        if (code < 0) return fail_in_pcre2(code, err);

        const PCRE2_SIZE *found = pcre2_get_ovector_pointer(splitter->match);
        size_t match_start = start + found[0], match_end = start + found[1];
        if (split(splitter, stage + 1, start, match_start, err) < 0) return -1;
        if (split(splitter, stage + 1, match_start, match_end, err) < 0) return -1;
        start = match_end;
    }
    return 0;
}

/* Copies `text` with ASCII's SUB, which no pattern singles out, for each byte of a fault. */
static void mask_faults(struct span text, struct buffer *out) {
    buffer_append(out, text);
    for (size_t at = utf8_valid_size(text); at < text.size;) {
        out->data[at++] = '\x1A';
        at += utf8_valid_size(span_slice(text, at, text.size));
    }
}

int pretokenizer_split(const struct pretokenizer *pretokenizer, struct span text,
                       pretokenizer_word_fn *take, void *context, struct err *err) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match) return fail_in_pcre2(PCRE2_ERROR_NOMEMORY, err);
    struct buffer subject = {0};
    mask_faults(text, &subject);

    struct splitter splitter = {pretokenizer, text, subject.data, match, take, context};
    int status = split(&splitter, 0, 0, text.size, err);

    buffer_fini(&subject);
    pcre2_match_data_free(match);
    return status;
}
