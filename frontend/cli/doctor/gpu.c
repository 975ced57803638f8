/* The driver is asked through nvidia-smi, which also knows best why it cannot reach a card. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "frontend/cli/doctor/pcie.h"
#include "frontend/hub/files.h"
#include "shared/util.h"

#ifndef NTX_CUDA_MAJOR
#define NTX_CUDA_MAJOR 0
#endif

enum { NOT_FOUND = 127, TIMED_OUT = 124 };

/* WSL2 keeps it in a folder that sudo takes out of PATH. The name is last, as it may hold commas.
 */
static const char query[] =
    "PATH=$PATH:/usr/lib/wsl/lib timeout 20 nvidia-smi --format=csv,noheader,nounits --query-gpu="
    "pci.bus_id,driver_version,compute_cap,memory.free,pstate,utilization.gpu,name 2>&1";
enum { BUS_ID, DRIVER_VERSION, COMPUTE_CAP, FREE_MIB, POWER_STATE, BUSY_PERCENT, NAME, N_FIELDS };

static bool split(char *line, char *fields[N_FIELDS]) {
    for (int i = 0; i < N_FIELDS; i++) {
        if (!line) return false;
        line += strspn(line, " ");
        fields[i] = strsep(&line, i == NAME ? "\n" : ",");
    }
    return strchr(fields[BUS_ID], ':') && strspn(fields[BUS_ID], "0123456789") >= 4;
}

/* A runtime works with every driver of its major version and later. */
static int least_driver(void) {
    return NTX_CUDA_MAJOR >= 13 ? 580 : NTX_CUDA_MAJOR == 12 ? 525 : 450;
}

/* It is then in P0, or in P2 if it is a GeForce. But P0 alone may be nvidia-smi's own doing. */
static bool is_at_work(char *fields[N_FIELDS]) {
    return (strcmp(fields[POWER_STATE], "P0") == 0 || strcmp(fields[POWER_STATE], "P2") == 0) &&
           strtol(fields[BUSY_PERCENT], NULL, 10) > 0;
}

static void check_card(struct exam *exam, char *fields[N_FIELDS]) {
    const char *name = fields[NAME];
    double capability = strtod(fields[COMPUTE_CAP], NULL);
    if (capability > 0 && capability < 8) {
        exam_add(exam, LEVEL_WARNING, "%s has compute capability %s, so ntx cannot use it", name,
                 fields[COMPUTE_CAP]);
        exam_cure(exam, "use a card of 8.0 or later, such as an RTX 30, or run on the CPU");
        return;
    }
    if (!NTX_CUDA_MAJOR) {
        exam_add(exam, LEVEL_WARNING, "%s is unused, since ntx was built without CUDA", name);
        exam_cure(exam, "install the CUDA Toolkit, and build ntx again");
    } else if (strtol(fields[DRIVER_VERSION], NULL, 10) < least_driver()) {
        exam_add(exam, LEVEL_WARNING, "%s is unused, since driver %s is too old for CUDA %d", name,
                 fields[DRIVER_VERSION], NTX_CUDA_MAJOR);
        exam_cure(exam, "install driver %d or later, or build ntx with an older CUDA Toolkit",
                  least_driver());
    } else {
        uint64_t free_bytes = strtoull(fields[FREE_MIB], NULL, 10) * MIB;
        exam_add(exam, LEVEL_OK, "%s with %s free, driver %s", name, format_size(free_bytes).text,
                 fields[DRIVER_VERSION]);
        if (!exam->vram_bytes) exam->vram_bytes = free_bytes;
    }
    struct line device = pcie_device(exam, fields[BUS_ID]);
    exam->topic = "link";
    if (*device.text) pcie_check_link(exam, device.text, name, !is_at_work(fields));
    exam->topic = "gpu";
}

/* The folder of the first of NVIDIA's display controllers, or "". */
static struct line find_card(const struct exam *exam) {
    struct hub_files all = files_in(line_of("%s/sys/bus/pci/devices", exam->root).text);
    struct line found = {""};
    for (size_t i = 0; i < all.count && !*found.text; i++) {
        struct line device = pcie_device(exam, all.paths[i]);
        if (line_is(read_line(device.text, "vendor"), "0x10de") &&
            strncmp(read_line(device.text, "class").text, "0x03", 4) == 0)
            found = device;
    }
    hub_files_fini(&all);
    return found;
}

static void explain_absence(struct exam *exam, int status, const char *complaint) {
    struct line card = find_card(exam), driver = pcie_driver(card.text);
    if (*card.text && !line_is(driver, "nvidia")) {
        exam_add(exam, LEVEL_WARNING, "the NVIDIA GPU at %s has %s%s, so ntx runs on the CPU",
                 path_base(card.text), *driver.text ? "the driver " : "no driver", driver.text);
        exam_cure(exam, "install NVIDIA's driver and reboot; under Secure Boot, enrol its key too");
    } else if (status != NOT_FOUND) {
        exam_add(exam, LEVEL_WARNING, "nvidia-smi fails: %s",
                 status == TIMED_OUT ? "it does not answer" : complaint);
        exam_cure(exam, "reboot if the driver was updated, else install it again; "
                        "a container needs --gpus all");
    } else if (*card.text) {
        exam_add(exam, LEVEL_WARNING, "the GPU at %s has its driver, but there is no nvidia-smi",
                 path_base(card.text));
        exam_cure(exam,
                  "install the driver's libraries and utilities; a container needs --gpus all");
    } else {
        exam_add(exam, LEVEL_NOTE, "no NVIDIA GPU was found, so ntx runs on the CPU");
        exam_cure(exam, "if there is one, %s",
                  exam->is_wsl ? "install NVIDIA's driver in Windows, not in WSL2"
                               : "check its power cables, and that lspci shows it");
    }
}

void check_gpu(struct exam *exam) {
    FILE *answer = popen(query, "re"); /* NOLINT(cert-env33-c): the command is a constant */
    struct line line, complaint = {""};
    bool has_card = false;
    while (answer && fgets(line.text, sizeof line.text, answer)) {
        if (!*complaint.text) complaint = line_of("%.*s", (int)strcspn(line.text, "\n"), line.text);
        char *fields[N_FIELDS];
        if (!split(line.text, fields)) continue;
        check_card(exam, fields);
        has_card = true;
    }
    int status = answer ? WEXITSTATUS(pclose(answer)) : NOT_FOUND;
    if (!has_card) {
        explain_absence(exam, status, complaint.text);
    } else if (!exam->is_wsl && !is_there(exam->root, "dev/nvidia-uvm")) {
        exam_add(exam, LEVEL_NOTE,
                 "/dev/nvidia-uvm is missing; CUDA, or ntx under sudo, will try to make it");
        exam_cure(exam, "sudo nvidia-modprobe -u -c 0");
    }
}
