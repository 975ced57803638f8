#include "gpuworker/pass/top.h"

#include <errno.h>
#include <math.h>

int top_select(const float *row, uint32_t n_vocab, struct work_candidate *best, uint32_t n_top,
               struct err *err) {
    uint32_t count = 0;
    float worst = NAN; /* nothing compares with it until the list is full */
    for (uint32_t token = 0; token < n_vocab; token++) {
        float logit = row[token];
        if (logit <= worst) continue;
        if (isnan(logit))
            return err_set(err, EDOM,
                           "the model's logits are not numbers; its file may be damaged");
        uint32_t at = count < n_top ? count++ : n_top - 1;
        for (; at > 0 && best[at - 1].logit < logit; at--) best[at] = best[at - 1];
        best[at] = (struct work_candidate){(int32_t)token, logit};
        if (count == n_top) worst = best[n_top - 1].logit;
    }
    return 0;
}

double top_log_sum_exp(const float *row, uint32_t n_vocab, float largest) {
    double sum = 0;
    for (uint32_t token = 0; token < n_vocab; token++) sum += expf(row[token] - largest);
    return largest + log(sum);
}
