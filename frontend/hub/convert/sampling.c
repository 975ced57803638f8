#include "frontend/hub/convert/sampling.h"

#include <errno.h>
#include <float.h>
#include <math.h>

#include "frontend/hub/files.h"
#include "shared/util.h"

static int check_supported(const json_t *generation, struct err *err) {
    static const struct {
        const char *name;
        double neutral; /* NAN if no number is */
    } others[] = {
        {"num_beams", 1},
        {"typical_p", 1},
        {"top_h", NAN},
        {"epsilon_cutoff", 0},
        {"eta_cutoff", 0},
        {"penalty_alpha", 0},
        {"guidance_scale", 1},
        {"dola_layers", NAN},
        {"no_repeat_ngram_size", 0},
        {"presence_penalty", 0},
        {"frequency_penalty", 0},
        {"encoder_repetition_penalty", 1},
        {"encoder_no_repeat_ngram_size", 0},
        {"exponential_decay_length_penalty", NAN},
        {"min_length", 0},
        {"min_new_tokens", 0},
        {"suppress_tokens", NAN},
        {"begin_suppress_tokens", NAN},
        {"bad_words_ids", NAN},
        {"force_words_ids", NAN},
        {"sequence_bias", NAN},
        {"stop_strings", NAN},
    };
    for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
        const json_t *value = json_given(generation, others[i].name);
        bool is_neutral = json_is_number(value) ? json_number_value(value) == others[i].neutral
                                                : json_is_array(value) && !json_array_size(value);
        if (value && !is_neutral)
            return err_set(err, ENOTSUP,
                           "%s is not supported; look for a GGUF version of the model",
                           others[i].name);
    }
    return 0;
}

static int write_real(const json_t *generation, const char *name, double least, double most,
                      const char *key, struct header *header, struct err *err) {
    const json_t *value = json_given(generation, name);
    if (!value) return 0;
    double number = json_number_value(value);
    if (!json_is_number(value) || number < least || number > most)
        return err_set(err, EINVAL, "%s must be a number from %g to %g", name, least, most);
    header_add_f32(header, key, (float)number);
    return 0;
}

static int write_temperature(const json_t *generation, struct header *header, struct err *err) {
    const char *key = "general.sampling.temp";
    if (!json_is_false(json_given(generation, "do_sample")))
        return write_real(generation, "temperature", 0, FLT_MAX, key, header, err);
    header_add_f32(header, key, 0);
    return 0;
}

/* vLLM's users write -1 where Transformers has 0, for "all". */
static int write_top_k(const json_t *generation, struct header *header, struct err *err) {
    const json_t *value = json_given(generation, "top_k");
    uint64_t top_k = 0;
    if (!value) return 0;
    if (json_number_value(value) != -1 && !json_whole(value, INT32_MAX, &top_k))
        return err_set(err, EINVAL, "top_k must be a whole number");
    header_add_i32(header, "general.sampling.top_k", (int32_t)top_k);
    return 0;
}

int sampling_write(const json_t *generation, struct header *header, struct err *err) {
    if (check_supported(generation, err) < 0 || write_temperature(generation, header, err) < 0 ||
        write_top_k(generation, header, err) < 0 ||
        write_real(generation, "top_p", 0, 1, "general.sampling.top_p", header, err) < 0 ||
        write_real(generation, "min_p", 0, 1, "general.sampling.min_p", header, err) < 0 ||
        write_real(generation, "repetition_penalty", FLT_MIN, FLT_MAX,
                   "general.sampling.penalty_repeat", header, err) < 0)
        return err_wrap(err, "generation_config.json");
    return 0;
}
