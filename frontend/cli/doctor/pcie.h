/* PCI devices as sysfs shows them. A `device` is the real path of its folder. */
#ifndef NTX_FRONTEND_CLI_DOCTOR_PCIE_H
#define NTX_FRONTEND_CLI_DOCTOR_PCIE_H

#include "frontend/cli/doctor/exam.h"

/* "" if there is none at that address, which may lack its domain or be in upper case. */
struct line pcie_device(const struct exam *exam, const char *address);

struct line pcie_driver(const char *device); /* its name, or "" */

/* Adds a finding, if sysfs knows the link: whether the way to the CPU carries all that the device
 * could. A device that is idle may have slowed its link to save power. */
void pcie_check_link(struct exam *exam, const char *device, const char *name, bool may_be_idle);

#endif
