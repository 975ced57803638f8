#!/usr/bin/env bash
# installed.sh BINDIR LIBDIR DOCDIR [MODEL]: uses an installed ntx from an empty folder, and builds
# libntx's example there. A model must have a chat template.
set -euo pipefail
bindir=$1 libdir=$2 docdir=$3
model=${4:+$(realpath -e "$4")}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export NTX_RUN_DIR=$work/run

for program in ntx ntx-frontend ntx-gpuworker ntx-ioserver; do "$bindir/$program" --version; done

flags=$(PKG_CONFIG_LIBDIR=$libdir/pkgconfig pkg-config --cflags --libs ntx)
# shellcheck disable=SC2086 # both are lists of words
${CC:-cc} "$docdir/examples/example.c" $flags -Wl,-rpath,"$libdir" -o example
if [[ -z $model ]]; then
    echo "SKIPPED asking a model: give MODEL=FILE"
    exit 0
fi

question="What is the capital of France?"
by_program=$("$bindir/ntx" chat -q -m "$model" -p "$question" -n 256 --temp 0)
by_library=$(./example "$model" "$question")
printf 'ntx chat: %s\nexample:  %s\n' "$by_program" "$by_library"
[[ $by_program && $by_library == "$by_program" ]]
