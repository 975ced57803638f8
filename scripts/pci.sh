# shellcheck shell=bash
# What the set-up scripts share: finding an NVMe drive, seeing whether anything uses it, and making
# or only showing a change. It is installed with them, so it needs nothing else of the sources.

shopt -s nullglob
export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin

root=${NTX_SYSROOT:-} # the tests' stand-in for /
pci=$root/sys/bus/pci
dry_run=

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() {
    say "$@"
    exit 1
}
have() { command -v "$1" >/dev/null; }

# The comment at the top of a script is its help.
show_help() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

wrong_usage() {
    say "$*; see --help"
    exit 2
}

# Takes an option that all the scripts have, or adds a word to `operands`.
operands=()
take_argument() {
    case $1 in
    --dry-run) dry_run=yes ;;
    -h | --help) show_help && exit ;;
    -*) wrong_usage "unknown option $1" ;;
    *) operands+=("$1") ;;
    esac
}

need_root() { [[ $dry_run || $root ]] || ((EUID == 0)) || die "this needs root: run it with sudo"; }

# Every change to the machine goes through one of these two.

run() {
    if [[ $dry_run ]]; then
        echo "would run:$(printf ' %q' "$@")"
    else
        "$@" || die "$1 failed"
    fi
}

# put TEXT FILE
put() {
    if [[ $dry_run ]]; then
        echo "would write '$1' to $2"
    else
        echo "$1" >"$2" || die "cannot write '$1' to $2"
    fi
}

# The kernel

# In its unsafe no-IOMMU mode VFIO makes up groups, so those prove nothing.
has_iommu() {
    local units=("$root"/sys/class/iommu/*)
    ((${#units[@]}))
}

load_driver() { [[ -d $pci/drivers/$1 ]] || run modprobe "$1"; }

# driver_of DEVICE_FOLDER: prints nothing if it has none.
driver_of() {
    local link
    if link=$(readlink "$1/driver"); then echo "${link##*/}"; fi
}

# A value from sysfs, without its padding or anything that could steer a terminal.
attribute() { tr -cd ' -~' <"$1" | sed 's/^ *//; s/ *$//'; }

# opener_of FILE...: prints "process PID (NAME)" if one has any of them open.
opener_of() {
    local file tests=() link process
    for file; do tests+=(-o -lname "$file"); done
    link=$(find "$root"/proc/[0-9]*/fd "$root/proc/self/fd" '(' "${tests[@]:1}" ')' -print -quit \
        2>/dev/null) || true
    process=${link%/fd/*}
    [[ -z $link ]] || echo "process ${process##*/} ($(attribute "$process/comm"))"
}

# The drive

is_nvme() { [[ $(<"$1/class") == 0x010802 ]]; }

list_drives() {
    local folder driver model
    for folder in "$pci"/devices/*; do
        is_nvme "$folder" || continue
        driver=$(driver_of "$folder")
        printf '  %s  %-9s' "${folder##*/}" "${driver:-no driver}"
        for model in "$folder"/nvme/nvme*/model; do printf '  %s' "$(attribute "$model")"; done
        echo
    done
}

# choose_drive ADDRESS: sets `bdf` and `device`, its folder.
choose_drive() {
    local problem drives
    bdf=${1,,}
    [[ $bdf == *:*:* ]] || bdf=0000:$bdf
    device=$pci/devices/$bdf
    if ! [[ $bdf =~ ^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$ ]]; then
        problem="'$1' is not a PCI address such as 0000:01:00.0"
    elif [[ ! -d $device ]]; then
        problem="there is no PCI device $bdf"
    elif ! is_nvme "$device"; then
        problem="$bdf is not an NVMe drive"
    else
        return 0
    fi
    drives=$(list_drives)
    die "$problem. This machine's NVMe drives:"$'\n'"${drives:-  none}"
}

# The sysfs folders of its namespaces. With native multipath the controller holds only a hidden
# path, nvme0c1n1, to the disk that people use, nvme0n1.
disks_of_drive() {
    local path
    for path in "$device"/nvme/nvme*/nvme*n*; do
        [[ ${path##*/} =~ ^(nvme[0-9]+)(c[0-9]+)?(n[0-9]+)$ ]] || continue
        echo "$root/sys/block/${BASH_REMATCH[1]}${BASH_REMATCH[3]}"
    done
}

# Each use_* function takes a disk's or partition's sysfs folder, and prints how it is used, if so.

names_block() { [[ $1 == /dev/* && $root$1 -ef $root/dev/${2##*/} ]]; }

use_as_mount() {
    local number place rest source member
    while read -r _ _ number _ place rest; do
        read -r _ source _ <<<"${rest#* - }"
        # The root's source may be a mere /dev/root, and btrfs makes up a number of its own.
        if [[ $number == "$(<"$1/dev")" ]] || names_block "$source" "$1"; then
            echo "is mounted on ${place//\\040/ }"
            return
        fi
    done <"$root/proc/self/mountinfo"
    for member in "$root"/sys/fs/btrfs/*/devices/*; do
        [[ ${member##*/} != "${1##*/}" ]] || echo "is part of a mounted btrfs file system"
    done
}

use_as_swap() {
    local source
    [[ -e $root/proc/swaps ]] || return 0
    while read -r source _; do
        if names_block "$source" "$1"; then echo "holds swap"; fi
    done <"$root/proc/swaps"
}

use_by_holder() {
    local holder kind
    for holder in "$1"/holders/*; do
        case ${holder##*/}:$(cat "$holder/dm/uuid" 2>/dev/null) in
        md*) kind=RAID ;;
        *:LVM-*) kind=LVM ;;
        *:CRYPT-*) kind=dm-crypt ;;
        *) kind="another block device" ;;
        esac
        echo "is held by $kind (${holder##*/})"
        return
    done
}

# A loop device neither shows as a holder nor claims what is under it.
use_by_loop() {
    local file
    for file in "$root"/sys/block/loop*/loop/backing_file; do
        if names_block "$(<"$file")" "$1"; then
            file=${file%/loop/*}
            echo "is under the loop device ${file##*/}"
            return
        fi
    done
}

# Commands such as a firmware update go through the controller's node, or the generic one.
use_by_process() {
    local name=${1##*/} controller opener
    local nodes=("$root/dev/$name" "$root/dev/ng${name#nvme}")
    for controller in "$device"/nvme/nvme*; do nodes+=("$root/dev/${controller##*/}"); done
    opener=$(opener_of "${nodes[@]}")
    [[ -z $opener ]] || echo "is open in $opener"
}

# The kernel knows of claims that we cannot see, such as ZFS's or a mount in a container, and
# refuses an exclusive open with EBUSY. The shell has no way to ask for one.
use_by_kernel() {
    have perl || die "this check needs perl"
    perl -MFcntl -MErrno -e 'print "is claimed by the kernel, as by ZFS or a mount in a container"
        if !sysopen(F, $ARGV[0], O_RDONLY | O_EXCL) && $! == Errno::EBUSY' "$root/dev/${1##*/}"
}

refuse_drive_in_use() {
    local disk blocks=() check block use
    while read -r disk; do blocks+=("$disk" "$disk/${disk##*/}"p*); done < <(disks_of_drive)
    # udev opens a disk for a moment whenever it appears or has been written.
    if [[ -z $root ]] && have udevadm; then udevadm settle --timeout=10 2>/dev/null || true; fi
    for check in use_as_{mount,swap} use_by_{holder,loop,process,kernel}; do
        for block in "${blocks[@]}"; do
            use=$("$check" "$block") || die "cannot tell whether /dev/${block##*/} is in use"
            [[ -z $use ]] || die "refusing $bdf: /dev/${block##*/} $use"
        done
    done
}

# wait_for COMMAND...: whether it succeeds within 30 s, which a slow drive may need to start.
wait_for() {
    local deadline=$((SECONDS + 30))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

is_bound_to() { [[ $(driver_of "$device") == "$1" ]]; }

# We cannot see who works through another driver, as SPDK does through uio_pci_generic.
refuse_foreign_driver() {
    local driver
    driver=$(driver_of "$device")
    [[ $driver =~ ^(|nvme|vfio-pci|pci-stub)$ ]] ||
        die "refusing $bdf: the driver $driver has it; stop what uses that, and unbind it first"
}

# rebind DRIVER OVERRIDE: whether the driver took the drive. An empty override lets the kernel choose.
rebind() {
    put "$2" "$device/driver_override"
    is_bound_to "" || put "$bdf" "$device/driver/unbind"
    put "$bdf" "$pci/drivers_probe"
    [[ $dry_run ]] || is_bound_to "$1"
}
