#include "shared/model/gguf_sniff.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "shared/util.h"

static const char old_ggml[] = "a model in the old GGML format; download a GGUF version of it";

static const struct {
    const char *magic, *what;
} signatures[] = {
    {"version https://git-lfs", "a Git LFS pointer; fetch the model itself with 'git lfs pull'"},
    {"PK\3\4", "a zip archive, perhaps a PyTorch checkpoint"},
    {"\x80\2", "a Python pickle, perhaps a PyTorch checkpoint"},
    {"\x1f\x8b", "gzip data; unpack it first"},
    {"lmgg", old_ggml},
    {"fmgg", old_ggml},
    {"tjgg", old_ggml},
    {"algg", "a LoRA adapter in the old GGML format"},
};

static bool starts_with(const uint8_t *start, size_t size, const char *magic) {
    return size >= strlen(magic) && memcmp(start, magic, strlen(magic)) == 0;
}

/* The 64-bit length of a JSON object, then the object. */
static bool is_safetensors(const uint8_t *start, size_t size) {
    return size > 8 && memcmp(start + 4, "\0\0\0\0{", 5) == 0;
}

const char *gguf_sniff(const uint8_t *start, size_t size) {
    if (is_safetensors(start, size))
        return "a safetensors file; 'ntx pull hf:ORG/REPO' converts a repository of those";
    for (size_t i = 0; i < ARRAY_SIZE(signatures); i++)
        if (starts_with(start, size, signatures[i].magic)) return signatures[i].what;

    size_t at = starts_with(start, size, "\xef\xbb\xbf") ? 3 : 0;
    while (at < size && isspace(start[at])) at++;
    if (starts_with(start + at, size - at, "<"))
        return "an HTML page, perhaps the one that links to the model; download it again";
    if (starts_with(start + at, size - at, "{")) return "JSON text";
    return NULL;
}
