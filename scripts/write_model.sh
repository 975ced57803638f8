#!/usr/bin/env bash
# Usage: write_model.sh [--dry-run] [--verify] [--lba N] FILE BDF
# Writes a GGUF file to the raw NVMe drive at that PCI address, OVER WHATEVER IS THERE, then reads
# it back and compares. It refuses a drive that is in use, and first asks for the drive's serial
# number on standard input. The drive must be bound to the kernel's driver.
#
#   --lba N    start at this block (0); give ntx the same number as --nvme-lba
#   --verify   only compare
#   --dry-run  check, and print the changes instead of making them
set -euo pipefail
# shellcheck source=scripts/pci.sh
. "$(dirname "$(readlink -f "$0")")/pci.sh"

CHUNK_BYTES=$((4 << 20))

check_model() {
    [[ -f $model && -r $model ]] || die "$model is not a file that can be read"
    cmp -s -n 4 "$model" <(echo GGUF) || die "$model is not a GGUF file"
    if [[ $model =~ -[0-9]{5}-of-0*([0-9]+)\.[^/]*$ ]] && ((10#${BASH_REMATCH[1]} > 1)); then
        die "$model is one shard of a model; join them first, with llama-gguf-split --merge"
    fi
    size_bytes=$(stat -Lc %s "$model")
}

# Sets `disk` to the folder of the namespace that ntx reads, which is the one with the lowest id.
find_disk() {
    local other
    is_bound_to nvme || die "$bdf is not bound to nvme; first run restore_nvme.sh $bdf"
    disk=
    while read -r other; do
        if [[ -z $disk ]] || (($(<"$other/nsid") < $(<"$disk/nsid"))); then disk=$other; fi
    done < <(disks_of_drive)
    [[ $disk ]] || die "$bdf has no namespace"
    node=$root/dev/${disk##*/}
    # dd would make a file of that name.
    [[ -e $node ]] || die "$node is missing"
}

find_offset() {
    local block_bytes disk_bytes
    block_bytes=$(<"$disk/queue/logical_block_size")
    disk_bytes=$(($(<"$disk/size") * 512))
    offset=$((lba * block_bytes))
    ((offset + size_bytes <= disk_bytes)) ||
        die "$size_bytes bytes from block $lba do not fit $node, which holds $disk_bytes"
}

examine() {
    check_model
    find_disk
    find_offset
    target="$size_bytes bytes from block $lba of $node"
}

# A drive that nothing uses now may still hold another system, such as Windows.
warn() {
    local partitions=("$disk/${disk##*/}"p*)
    say "this DESTROYS what is in $target, the $(attribute "$device"/nvme/nvme*/model) at $bdf"
    if ((lba == 0 && ${#partitions[@]})); then
        say "that includes its partition table, so ALL its partitions are lost"
    fi
    # Unlike lsblk, this looks at the drive itself and not at what udev remembers.
    blkid -c /dev/null -s PTTYPE -s TYPE -s LABEL -s PARTLABEL \
        "$node" "${partitions[@]/#*\//$root/dev/}" >&2 || true
}

# We do not show the number: looking it up is what catches a wrong address.
confirm() {
    local answer serial agreed=$target
    serial=$(attribute "$device"/nvme/nvme*/serial)
    printf "Type the drive's serial number (on its label, or in lsblk -do NAME,MODEL,SERIAL): " >&2
    read -r answer || true
    [[ -t 0 ]] || echo >&2
    [[ $answer && $answer == "$serial" ]] ||
        die "that is not the serial number of $bdf; nothing was written"
    # The answer may have been long in coming, and Linux gives a disk's name to the next that comes.
    examine
    [[ $target == "$agreed" ]] || die "it would now be $target; nothing was written"
    refuse_drive_in_use
}

write() {
    # Firmware that finds a GPT's backup at the end may restore it over the model's header.
    if ((lba == 0)) && have wipefs; then run wipefs --quiet --all "$node"; fi
    run dd if="$model" of="$node" bs="$CHUNK_BYTES" seek="$offset" count="$size_bytes" \
        iflag=fullblock,count_bytes oflag=direct,seek_bytes conv=notrunc,nocreat,fsync \
        status="$progress"
}

# Past the page cache, so that the bytes come from the drive.
verify() {
    dd if="$node" bs="$CHUNK_BYTES" skip="$offset" count=$(((size_bytes + 4095) / 4096 * 4096)) \
        iflag=direct,skip_bytes,count_bytes status="$progress" |
        { cmp -n "$size_bytes" - "$model" >&2 && cat >/dev/null; } ||
        die "$node does not hold $model from block $lba"
    say "$node holds $model from block $lba, byte for byte"
}

lba=0 only_verify='' progress=none
[[ ! -t 2 ]] || progress=progress
while (($#)); do
    case $1 in
    --verify) only_verify=yes ;;
    --lba)
        [[ ${2:-} =~ ^[0-9]{1,14}$ ]] || wrong_usage "--lba needs a block's number"
        lba=$((10#$2))
        shift
        ;;
    *) take_argument "$1" ;;
    esac
    shift
done
((${#operands[@]} == 2)) || wrong_usage "name a GGUF file, and a drive by its PCI address"
model=${operands[0]}
choose_drive "${operands[1]}"
need_root
examine

if [[ -z $only_verify ]]; then
    refuse_drive_in_use
    warn
    [[ $dry_run ]] || confirm
    write
    [[ -z $dry_run ]] || exit 0
fi
verify
