#!/usr/bin/env bash
# installed.sh BINDIR LIBDIR [MODEL]: uses an installed ntx from an empty folder, with nothing of
# the source or the build in reach.
set -euo pipefail
export PATH=$1:$PATH
model=${3:+$(realpath -e "$3")}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export NTX_RUN_DIR=$work/run

for program in ntx ntx-frontend ntx-gpuworker ntx-ioserver; do "$1/$program" --version; done
[[ $model ]] || exit 0

text=$(ntx -q -m "$model" -p "Once upon a time," -n 16 --temp 0 --ignore-eos)
echo "ntx: $text"
[[ $text ]]
