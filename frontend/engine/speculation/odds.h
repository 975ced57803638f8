/* How far a drafter is to be believed. It claims a chance for each guess; this counts how often
 * such claims came true, and corrects the next ones. Start from {0}, which believes them. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_ODDS_H
#define NTX_FRONTEND_ENGINE_SPECULATION_ODDS_H

#include <stdbool.h>

enum { ODDS_BINS = 16 };

struct odds {
    struct odds_bin {
        float claimed, came_true;
    } bins[ODDS_BINS];
};

float odds_correct(const struct odds *odds, float claim);
void odds_record(struct odds *odds, float claim, bool came_true);

#endif
