#!/usr/bin/env bash
# Usage: restore_nvme.sh [--dry-run] BDF
# Gives the NVMe drive at that PCI address back to the kernel's driver. It refuses a drive that is
# in use.
#
#   --dry-run  check, and print the changes instead of making them
set -euo pipefail
# shellcheck source=scripts/pci.sh
. "$(dirname "$(readlink -f "$0")")/pci.sh"

# Unbinding would wait, past any signal, until that process lets go.
refuse_drive_in_vfio() {
    local group nodes node opener
    group=$(readlink "$device/iommu_group") || return 0
    nodes=("$root/dev/vfio/${group##*/}")
    for node in "$device"/vfio-dev/*; do nodes+=("$root/dev/vfio/devices/${node##*/}"); done
    opener=$(opener_of "${nodes[@]}")
    [[ -z $opener ]] || die "refusing $bdf: it is open in $opener; stop that first"
}

has_disks() { [[ $(disks_of_drive) ]]; }

for argument; do take_argument "$argument"; done
((${#operands[@]} == 1)) || wrong_usage "name one drive by its PCI address"
choose_drive "${operands[0]}"
need_root
if is_bound_to nvme; then
    say "$bdf is bound to nvme already"
    exit
fi
refuse_foreign_driver
refuse_drive_in_vfio

load_driver nvme
rebind nvme "" || wait_for is_bound_to nvme || die "nvme did not take $bdf; dmesg may say why"
[[ -z $dry_run ]] || exit 0
wait_for has_disks || die "$bdf is bound to nvme, but shows no disk; dmesg may say why"
say "$bdf is bound to nvme"
