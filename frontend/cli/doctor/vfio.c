/* What `--nvme` needs. The set-up scripts look deeper, and make the changes. */
#include "frontend/cli/doctor/pcie.h"
#include "frontend/hub/files.h"

/* Where it is installed, or else in the sources beside build/. */
static struct line find_script(const char *name) {
    struct line programs = real_path("/proc/self", "exe");
    programs.text[path_base(programs.text) - programs.text] = '\0';
    struct line path = real_path(programs.text, line_of("../share/ntx/scripts/%s", name).text);
    if (!*path.text) path = real_path(programs.text, line_of("../scripts/%s", name).text);
    return *path.text ? path : line_of("scripts/%s", name);
}

static bool check_iommu(struct exam *exam) {
    struct hub_files units = files_in(line_of("%s/sys/class/iommu", exam->root).text);
    bool is_on = units.count > 0;
    hub_files_fini(&units);
    if (exam->is_wsl) {
        exam_add(exam, LEVEL_PROBLEM, "WSL2 has no VFIO, which --nvme needs");
        exam_cure(exam, "keep the model in a file");
    } else if (!is_on) {
        exam_add(exam, LEVEL_PROBLEM, "the IOMMU is off, and --nvme needs it");
        exam_cure(exam, "sudo %s", find_script("setup_system.sh").text);
    } else {
        exam_add(exam, LEVEL_OK, "the IOMMU is on");
    }
    return is_on && !exam->is_wsl;
}

/* VFIO hands out a group only if no driver of the kernel can start DMA from any device in it. */
static void check_group(struct exam *exam, const char *device) {
    struct hub_files members = files_in(line_of("%s/iommu_group/devices", device).text);
    for (size_t i = 0; i < members.count; i++) {
        struct line other = pcie_device(exam, members.paths[i]), driver = pcie_driver(other.text);
        if (line_is(other, device) || line_is(driver, "") || line_is(driver, "vfio-pci") ||
            line_is(driver, "pci-stub") || line_is(driver, "pcieport"))
            continue;
        exam_add(exam, LEVEL_PROBLEM, "%s shares its IOMMU group with %s, which the driver %s uses",
                 exam->drive, members.paths[i], driver.text);
        if (line_is(driver, "vmd"))
            exam_cure(exam,
                      "turn VMD off in the firmware, unless a Windows here starts through it");
        else
            exam_cure(exam, "move the drive to a slot that is wired to the CPU, or turn on ACS in "
                            "the firmware");
    }
    hub_files_fini(&members);
}

void check_vfio(struct exam *exam) {
    if (!exam->drive || !check_iommu(exam)) return;
    struct line device = pcie_device(exam, exam->drive);
    if (!*device.text || !line_is(read_line(device.text, "class"), "0x010802")) {
        exam_add(exam, LEVEL_PROBLEM, "there is no NVMe drive at %s", exam->drive);
        exam_cure(exam, "%s --check lists the drives", find_script("setup_system.sh").text);
        return;
    }
    if (line_is(pcie_driver(device.text), "vfio-pci")) {
        exam_add(exam, LEVEL_OK, "%s is bound to vfio-pci", exam->drive);
    } else {
        exam_add(exam, LEVEL_PROBLEM, "%s is not bound to vfio-pci", exam->drive);
        exam_cure(exam, "sudo %s %s", find_script("setup_nvme.sh").text, exam->drive);
    }
    check_group(exam, device.text);
    pcie_check_link(exam, device.text, exam->drive, true); /* vfio-pci puts it to sleep */
}
