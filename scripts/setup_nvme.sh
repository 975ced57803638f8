#!/usr/bin/env bash
# Usage: setup_nvme.sh [--dry-run] BDF
# Takes the NVMe drive at that PCI address from the kernel and binds it to vfio-pci, for
# `ntx --nvme BDF`, until restore_nvme.sh or a reboot. It refuses a drive that is in use, and leaves
# its contents alone.
#
#   --dry-run  check, and print the changes instead of making them
set -euo pipefail
# shellcheck source=scripts/pci.sh
. "$(dirname "$(readlink -f "$0")")/pci.sh"

# VFIO hands out a group only if no driver of the kernel can start DMA from any device in it.
refuse_shared_group() {
    local other driver
    [[ -e $device/iommu_group ]] || die "$bdf is not behind the IOMMU"
    for other in "$device"/iommu_group/devices/*; do
        driver=$(driver_of "$other")
        [[ $driver != vmd ]] ||
            die "$bdf is behind Intel's VMD, which keeps it from VFIO. Turn VMD off in the" \
                "firmware, unless a Windows here starts through it."
        [[ ${other##*/} == "$bdf" || $driver =~ ^(|vfio-pci|pci-stub|pcieport)$ ]] ||
            die "$bdf shares its IOMMU group with ${other##*/}, which the driver $driver uses." \
                "Move the drive to a slot that is wired to the CPU, or turn on ACS in the firmware."
    done
}

for argument; do take_argument "$argument"; done
((${#operands[@]} == 1)) || wrong_usage "name one drive by its PCI address"
choose_drive "${operands[0]}"
need_root
refuse_foreign_driver
refuse_drive_in_use
has_iommu || die "the IOMMU is off; setup_system.sh turns it on"
refuse_shared_group
if is_bound_to vfio-pci; then
    say "$bdf is bound to vfio-pci already"
    exit
fi

load_driver vfio-pci
# vfio-pci lets an idle drive sleep, and some do not come back once their power has been cut.
[[ ! -e $device/d3cold_allowed ]] || put 0 "$device/d3cold_allowed"
if ! rebind vfio-pci vfio-pci; then
    rebind nvme "" || true
    die "vfio-pci did not take $bdf, so it goes back to the kernel's driver; dmesg may say why"
fi
[[ $dry_run ]] || say "$bdf is bound to vfio-pci. Try: sudo ntx --nvme $bdf -p Hello"
