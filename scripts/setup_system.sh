#!/usr/bin/env bash
# Usage: setup_system.sh [--check | --dry-run]
# Makes the machine ready for `ntx --nvme`: loads vfio-pci and, if the IOMMU is off, adds what turns
# it on to the kernel's command line, through GRUB. A model in a file needs none of this.
# The exit status is 0 only if the machine is ready now.
#
#   --check    only say what is missing
#   --dry-run  also print the changes, instead of making them
set -euo pipefail
# shellcheck source=scripts/pci.sh
. "$(dirname "$(readlink -f "$0")")/pci.sh"

# Pass-through keeps translation, and its cost, away from the devices that the kernel drives.
IOMMU_OPTIONS="intel_iommu=on iommu=pt"

is_ready=yes
ok() { echo "ok       $*"; }
missing() {
    echo "missing  $*"
    is_ready=
}

add_kernel_options() {
    local file=$root/etc/default/grub.d/ntx.cfg undo
    if have update-grub; then
        run mkdir -p "${file%/*}"
        put "GRUB_CMDLINE_LINUX=\"\$GRUB_CMDLINE_LINUX $IOMMU_OPTIONS\"" "$file"
        run update-grub
        undo="remove $file and run update-grub"
    elif have grubby; then
        run grubby --update-kernel=ALL --args="$IOMMU_OPTIONS"
        undo="run grubby --update-kernel=ALL --remove-args='$IOMMU_OPTIONS'"
    else
        say "there is no GRUB here: add $IOMMU_OPTIONS in your boot loader, and reboot"
        return
    fi
    [[ $dry_run ]] || say "reboot to turn the IOMMU on. To undo this, $undo."
}

set_up_iommu() {
    local tables=$root/sys/firmware/acpi/tables
    local turned_off=' ((intel_|amd_)?iommu=off|intremap=off|nointremap) '
    if [[ " $(<"$root/proc/cmdline") " =~ $turned_off ]]; then
        missing "IOMMU: remove ${BASH_REMATCH[1]} from the kernel's command line, and reboot"
    elif has_iommu; then
        ok "the IOMMU is on"
    elif [[ -e $tables/DMAR && $(<"$root/proc/cmdline") == *intel_iommu=on* ]]; then
        missing "IOMMU: it was asked for, but has not started; dmesg | grep DMAR may say why"
    elif [[ -e $tables/DMAR ]]; then
        missing "IOMMU: the kernel's command line needs $IOMMU_OPTIONS"
        [[ $only_check ]] || add_kernel_options
    else # Linux uses AMD's and Arm's unasked, if the firmware offers them
        missing "IOMMU: turn on VT-d, AMD-Vi or IOMMU in the firmware's settings"
    fi
}

# setup_nvme.sh loads it too, so nothing has to be kept for the next boot.
set_up_vfio() {
    if [[ -d $pci/drivers/vfio-pci ]]; then
        ok "vfio-pci is loaded"
    elif modprobe --dry-run --quiet vfio-pci 2>/dev/null; then
        ok "vfio-pci can be loaded"
        [[ $only_check ]] || load_driver vfio-pci
    else
        missing "vfio-pci: install this kernel's modules, or a kernel with CONFIG_VFIO_PCI"
    fi
}

only_check=
for argument; do
    if [[ $argument == --check ]]; then only_check=yes; else take_argument "$argument"; fi
done
((${#operands[@]} == 0)) || wrong_usage "unexpected argument ${operands[0]}"
[[ $only_check ]] || need_root
[[ $(<"$root/proc/sys/kernel/osrelease") != *[Mm]icrosoft* ]] ||
    die "WSL2 cannot hand a drive to VFIO; keep the model in a file on its Linux file system"

set_up_iommu
set_up_vfio
drives=$(list_drives)
printf 'NVMe drives:\n%s\n' "${drives:-  none}"
[[ $is_ready ]]
