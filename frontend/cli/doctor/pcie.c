#include "frontend/cli/doctor/pcie.h"

#include <ctype.h>
#include <stdlib.h>

#include "frontend/hub/files.h"

struct link {
    double gt_s;
    long n_lanes;
};

struct line pcie_device(const struct exam *exam, const char *address) {
    bool has_domain = strchr(address, ':') != strrchr(address, ':');
    /* nvidia-smi writes eight digits for the domain, and Linux at least four. */
    while (*address == '0' && strcspn(address, ":") > 4) address++;
    struct line name = line_of("sys/bus/pci/devices/%s%s", has_domain ? "" : "0000:", address);
    for (char *at = name.text; *at; at++) *at = (char)tolower((unsigned char)*at);
    return real_path(exam->root, name.text);
}

struct line pcie_driver(const char *device) {
    return line_of("%s", path_base(real_path(device, "driver").text));
}

/* `which` is "max" or "current". A device that is asleep or not PCIe gives 0 lanes. */
static struct link read_link(const char *device, const char *which) {
    struct link link = {
        strtod(read_line(device, line_of("%s_link_speed", which).text).text, NULL),
        strtol(read_line(device, line_of("%s_link_width", which).text).text, NULL, 10),
    };
    return link.gt_s > 0 && link.n_lanes > 0 && link.n_lanes <= 32 ? link : (struct link){0};
}

/* The first two generations send 10 bits for 8, and the later ones about 130 for 128. */
static double gb_s(struct link link) {
    return link.gt_s * (double)link.n_lanes / 8 * (link.gt_s < 8 ? 8.0 / 10 : 128.0 / 130);
}

/* The slowest link between the device and the CPU. The ports of a virtual machine are made up. */
static struct link read_way(const struct exam *exam, const char *device, const char *which) {
    struct link least = read_link(device, which);
    struct line port = line_of("%s", device);
    for (char *slash; !exam->is_virtual && (slash = strrchr(port.text, '/'));) {
        *slash = '\0';
        struct link link = read_link(port.text, which);
        if (link.n_lanes && gb_s(link) < gb_s(least)) least = link;
    }
    return least;
}

/* Each link runs at the lesser speed and the lesser width of its two ends. */
static struct link read_best_way(const struct exam *exam, const char *device) {
    struct link own = read_link(device, "max"), way = read_way(exam, device, "max");
    struct link port = exam->is_virtual ? own : read_link(real_path(device, "..").text, "max");
    if (port.n_lanes && port.n_lanes < own.n_lanes) own.n_lanes = port.n_lanes;
    if (port.n_lanes && port.gt_s < own.gt_s) own.gt_s = port.gt_s;
    return gb_s(way) < gb_s(own) ? way : own;
}

static struct line describe(struct link link) {
    int generation = link.gt_s < 5 ? 1 : 2;
    for (int gt_s = 8; gt_s <= link.gt_s; gt_s *= 2) generation++;
    return line_of("PCIe %d x%ld (%.1f GB/s)", generation, link.n_lanes, gb_s(link));
}

void pcie_check_link(struct exam *exam, const char *device, const char *name, bool may_be_idle) {
    struct link own = read_link(device, "max"), now = read_link(device, "current");
    if (!own.n_lanes) return;
    struct link best = read_best_way(exam, device), slowest = read_way(exam, device, "current");
    if (now.n_lanes && may_be_idle) /* then only the width says anything */
        slowest = (struct link){best.gt_s, now.n_lanes};

    bool is_degraded = now.n_lanes && gb_s(slowest) < gb_s(best);
    if (is_degraded) {
        exam_add(exam, LEVEL_WARNING, "%s runs at %s, though it and its slot can do %s", name,
                 describe(slowest).text, describe(best).text);
        exam_cure(exam,
                  "%sreseat it, remove any riser, set the slot's speed to Auto in the "
                  "firmware, and see in the board's manual which slots share their lanes",
                  may_be_idle ? "if that stays so while a model is running: " : "");
    }
    if (gb_s(best) < gb_s(own)) {
        exam_add(exam, LEVEL_WARNING, "%s can do %s, but its way to the CPU only %s", name,
                 describe(own).text, describe(best).text);
        exam_cure(exam, "move it to a faster slot if the board has one, usually that nearest to "
                        "the CPU; this matters when weights are streamed");
    } else if (!is_degraded) {
        exam_add(exam, LEVEL_OK, "%s has its full link, %s%s", name, describe(own).text,
                 now.gt_s < own.gt_s ? ", which it slows while idle" : "");
    }
}
