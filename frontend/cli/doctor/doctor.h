/* `ntx doctor`: what on this machine stops or slows ntx, and the cure. It changes nothing. */
#ifndef NTX_FRONTEND_CLI_DOCTOR_DOCTOR_H
#define NTX_FRONTEND_CLI_DOCTOR_DOCTOR_H

#include <stdbool.h>

#include "frontend/hub/hub.h"
#include "shared/err.h"

/* Prints its findings. `model` and `drive`, a PCI address, are what the user means to run, or NULL.
 * Returns 0, or 1 if one of the findings would stop that, or -1 if it cannot print. */
int doctor_run(const struct hub_files *model, const char *drive, bool as_json, struct err *err);

#endif
