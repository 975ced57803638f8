/* The input is the start of a GGUF file. It goes through the parser, and then through the two that
 * believe a header's numbers: the worker's description of the model, and the tokenizer. */
#include <string.h>

#include "frontend/text/tokenizer/tokenizer.h"
#include "gpuworker/arch/load.h"
#include "shared/log.h"
#include "tests/fuzz/target.h"

/* The one source that the worker sees: the input, and zeros after it. The linker sends the worker's
 * calls to these functions. */

static struct span input;
static const struct io_source source = {.name = "input", .size_bytes = 256 << 10};

__typeof__(io_sources) fake_io_sources __asm__("__wrap_io_sources");
const struct io_source *fake_io_sources(const struct io_client *io, uint32_t *count) {
    (void)io;
    *count = 1;
    return &source;
}

__typeof__(reader_new) fake_reader_new __asm__("__wrap_reader_new");
struct reader *fake_reader_new(struct io_client *io, struct err *err) {
    (void)io, (void)err;
    return xcalloc(1, 1);
}

__typeof__(reader_free) fake_reader_free __asm__("__wrap_reader_free");
void fake_reader_free(struct reader *reader) {
    free(reader);
}

static void require_inside(uint64_t offset, uint64_t size_bytes) {
    REQUIRE(offset <= source.size_bytes && size_bytes <= source.size_bytes - offset);
}

__typeof__(reader_gather) fake_reader_gather __asm__("__wrap_reader_gather");
int fake_reader_gather(struct reader *reader, const struct io_extent *extents, size_t count,
                       void *out, struct err *err) {
    (void)reader, (void)err;
    REQUIRE(count == 1);
    require_inside(extents->offset, extents->size_bytes);
    memset(out, 0, extents->size_bytes);
    if (extents->offset < input.size)
        memcpy(out, input.data + extents->offset,
               min_u64(extents->size_bytes, input.size - extents->offset));
    return 0;
}

static int read_input(void *reader, void *buffer, uint64_t offset, size_t size, struct err *err) {
    return fake_reader_gather(reader, &(struct io_extent){0, offset, size}, 1, buffer, err);
}

__typeof__(reader_read_gguf) fake_reader_read_gguf __asm__("__wrap_reader_read_gguf");
struct gguf *fake_reader_read_gguf(struct reader *reader, uint32_t index, struct err *err) {
    REQUIRE(index == 0);
    return gguf_read(read_input, reader, source.size_bytes, err);
}

static void check_tensor(const struct tensor *tensor) {
    const struct quant_info *type = quant_info(tensor->type);
    require_inside(tensor->extent.offset, tensor->extent.size_bytes);
    REQUIRE(tensor->extent.size_bytes ==
            (uint64_t)tensor->n_rows * (tensor->n_cols / type->block_weights) * type->block_bytes);
}

static void check_experts(const struct model *model, const struct expert_row *row) {
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
        struct tensor last = row->tensors[i];
        check_tensor(&last);
        last.extent.offset += (model->n_experts - 1) * row->stride_bytes[i];
        check_tensor(&last);
    }
}

static void describe_model(void) {
    struct err err;
    struct shards *shards = shards_read(NULL, 0, 1, &err);
    struct model *model = shards ? model_load(shards, NULL, &err) : NULL;
    if (model) {
        for (const struct vector *vector = model->vectors; vector; vector = vector->next)
            check_tensor(&vector->tensor);
        for (uint32_t i = model->n_leading_dense; i < model->n_expert_rows; i++)
            check_experts(model, &model->experts[i]);
        for (const struct unit *unit = model->units; unit < model->units + model->n_units; unit++)
            for (uint32_t i = 0; i < unit->n_tensors; i++) check_tensor(&unit->tensors[i]);
    }
    model_free(model);
    shards_free(shards);
}

static void tokenize(const struct gguf *gguf) {
    static const char text[] = "<s> the cat's 12 \xc3\xa9\xff\n";
    struct err err;
    struct tokenizer *tokenizer = tokenizer_new(gguf, &err);
    if (!tokenizer) return;
    struct tokens tokens = {0};
    tokenizer_encode(tokenizer, text, strlen(text), TOKENIZE_ADD_BOS | TOKENIZE_PARSE_SPECIAL,
                     &tokens, &err);
    for (size_t i = 0; i < tokens.count; i++) {
        REQUIRE((uint32_t)tokens.ids[i] < tokenizer_n_tokens(tokenizer));
        tokenizer_piece(tokenizer, tokens.ids[i]);
    }
    tokens_fini(&tokens);
    tokenizer_free(tokenizer);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    log_init("gguf", LOG_QUIET);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct err err;
    struct gguf *gguf = gguf_read_header(data, size, &err);
    if (gguf) {
        size_t header_bytes, n_tensors;
        const void *header = gguf_header(gguf, &header_bytes);
        REQUIRE(header_bytes <= size && memcmp(header, data, header_bytes) == 0);
        const struct gguf_tensor *tensors = gguf_tensors(gguf, &n_tensors);
        for (size_t i = 0; i < n_tensors; i++)
            REQUIRE(gguf_find_tensor(gguf, tensors[i].name) == &tensors[i]);
        tokenize(gguf);
        gguf_free(gguf);
    }
    input = (struct span){(const char *)data, size};
    describe_model();
    return 0;
}
