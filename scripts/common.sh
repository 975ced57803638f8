# shellcheck shell=bash
# What run, test and lint share: installing what is missing, and building. Nothing here reads
# standard input, writes to standard output or changes directory, for those belong to ntx.

top=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
build=$(realpath -m "${NTX_BUILD:-$top/build}")
cache=$(realpath -m "${NTX_TEST_CACHE:-${XDG_CACHE_HOME:-${HOME:-$build}/.cache}/ntx-tests}")
jobs=${NTX_JOBS:-$(nproc)}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() {
    say "$@"
    exit 1
}
have() { command -v "$1" >/dev/null; }

# logged LOG COMMAND...: shows the end of the command's output only if it fails.
logged() {
    local log=$1
    shift
    "$@" </dev/null >"$log" 2>&1 && return
    tail -n 30 "$log" >&2
    die "that failed; $log has the whole output"
}

# locked FOLDER COMMAND...: two scripts may be at work at once, as in a pipeline.
locked() (
    mkdir -p "$1"
    exec 9<"$1"
    flock 9
    "${@:2}"
)

# Packages

missing=()

# need APT_PACKAGE DNF_PACKAGE PROBE...: notes the package as missing if the probe fails.
need() {
    if "${@:3}" </dev/null &>/dev/null; then
        return
    elif have apt-get; then
        [[ $(dpkg-query -Wf '${Status}' "$1" 2>/dev/null) == *' installed' ]] || missing+=("$1")
    else
        rpm -q --whatprovides "$2" &>/dev/null || missing+=("$2")
    fi
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

install_packages() {
    if have apt-get; then
        # One unreachable source fails the update, though the others may have all that we need.
        as_root apt-get -qq update || true
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get -qq -y --no-install-recommends install "$@"
    else
        as_root dnf -q -y install "$@"
    fi
}

install_missing() {
    ((${#missing[@]})) || return 0
    have apt-get || have dnf || die "install these or their equivalents first: ${missing[*]}"
    if ((EUID == 0)); then
        say "installing: ${missing[*]}"
    else
        have sudo || die "there is no sudo; install these packages as root first: ${missing[*]}"
        say "installing with sudo: ${missing[*]}"
    fi
    locked "$top" install_packages "${missing[@]}" </dev/null >/dev/null ||
        die "cannot install ${missing[*]}"
    missing=()
}

find_nvcc() { "$top/scripts/find_nvcc"; }

need_build_packages() {
    need gcc gcc have cc
    need libc6-dev glibc-devel test -e /usr/include/stdio.h
    need make make have make
    need autoconf autoconf have autoreconf
    need automake automake have automake
    need pkgconf pkgconf-pkg-config have pkg-config
    need libuv1-dev libuv-devel pkg-config --exists libuv
    need liburing-dev liburing-devel pkg-config --exists liburing
    need libseccomp-dev libseccomp-devel pkg-config --exists libseccomp
    need libpcre2-dev pcre2-devel pkg-config --exists libpcre2-8
    need libjansson-dev jansson-devel pkg-config --exists jansson
    need libcurl4-openssl-dev libcurl-devel pkg-config --exists libcurl
    need libmicrohttpd-dev libmicrohttpd-devel pkg-config --exists libmicrohttpd
    need libedit-dev libedit-devel pkg-config --exists libedit
    need nettle-dev nettle-devel pkg-config --exists nettle
    need libunistring-dev libunistring-devel test -e /usr/include/uninorm.h
    need ca-certificates ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
    if find_nvcc >/dev/null; then need g++ gcc-c++ have g++; fi
}

need_test_packages() {
    need_build_packages
    need libcmocka-dev libcmocka-devel pkg-config --exists cmocka
    need python3-venv python3 python3 -c 'import ensurepip'
}

# Each release formats a little differently. This one is in both Debian 12 and Ubuntu 24.04.
CLANG=14

need_lint_packages() {
    need_test_packages
    need git git have git
    need "clang-format-$CLANG" clang-tools-extra have "clang-format-$CLANG"
    need "clang-tidy-$CLANG" clang-tools-extra have "clang-tidy-$CLANG"
    need shellcheck ShellCheck have shellcheck
}

# Building

# The compute capabilities of the installed cards, such as 86, one a line.
installed_cards() {
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
        sed -n 's/^\([0-9]*\)\.\([0-9]\)$/\1\2/p' | sort -nu
}

# Compiling for the installed cards alone is several times quicker than for all that we support.
cuda_option() {
    local nvcc cards card arch archs=()
    cards=$(installed_cards || true)
    if ! nvcc=$(find_nvcc); then
        if [[ -n $cards || ! -e $build/Makefile ]]; then
            say "${nvcc:-there is no nvcc}, so ntx will run on the CPU. For an NVIDIA GPU, install" \
                "the CUDA Toolkit from https://developer.nvidia.com/cuda-downloads and run this again."
        fi
        echo --without-cuda
        return
    fi
    for card in ${cards:-80}; do
        arch=$("$nvcc" --list-gpu-code | sed 's/^sm_//' | sort -n |
            awk -v card="$card" '/^[0-9]+$/ && $1 >= 80 && $1 <= card' | tail -n 1)
        [[ $arch ]] || continue
        archs+=("$arch")
        ((arch / 10 == card / 10)) ||
            say "the GPU (sm_$card) is newer than $nvcc, so its driver will compile ntx's kernels" \
                "at their first start, for about a minute. A newer CUDA Toolkit avoids that."
    done
    if ((${#archs[@]})); then
        echo "--with-cuda-arch=$(printf '%s\n' "${archs[@]}" | uniq | xargs)"
    else
        say "ntx will run on the CPU: its GPU code needs compute capability 8.0 or later."
        echo --without-cuda
    fi
}

# Configures again whenever the options or the machine call for it. A folder that was configured
# by hand stays as it is.
configure_unlocked() {
    local stamp=$build/configured-with options wanted
    [[ -e $build/Makefile && ! -e $stamp ]] && return
    read -ra options <<<"${NTX_CONFIGURE_FLAGS:-}"
    [[ ${options[*]} == *--with*-cuda* ]] || options+=("$(cuda_option)")
    wanted="$top ${options[*]} $(find_nvcc || true) $(pkg-config --silence-errors --modversion cmocka || true)"
    [[ -e $build/Makefile && $(<"$stamp") == "$wanted" ]] && return

    say "configuring $build with ${options[*]}"
    make -C "$build" clean &>/dev/null || true # objects do not depend on the options
    : >"$stamp"
    logged "$build/configure.log" autoreconf -i "$top"
    logged "$build/configure.log" env -C "$build" "$top/configure" "${options[@]}"
    echo "$wanted" >"$stamp"
}

configure_build() { locked "$build" configure_unlocked; }

make_unlocked() {
    make -C "$build" -q "$@" </dev/null &>/dev/null && return
    say "building"
    logged "$build/make.log" make -C "$build" -j"$jobs" "$@"
}

build_targets() {
    configure_build
    locked "$build" make_unlocked "$@"
}

# make_value EXPRESSION: prints it as the configured Makefile expands it.
make_value() {
    make -C "$build" Makefile </dev/null &>/dev/null # or its remaking would print into the value
    make -s -C "$build" --eval="value: ; \$(info $1)" value
}

# Python

make_venv() {
    [[ -e $1/complete ]] && "$1/bin/python" -c '' && return
    say "installing $2 into $1"
    logged "$cache/venv.log" python3 -m venv --clear "$1"
    logged "$cache/venv.log" "$1/bin/pip" install -r "$top/$2" "${@:3}"
    touch "$1/complete"
}

# venv_folder NAME REQUIREMENTS: another one whenever the pins or Python change.
venv_folder() { echo "$cache/$1-$({ python3 -V && cat "$top/$2"; } | sha256sum | head -c 12)"; }

# Puts the pinned Python packages and their programs first on PATH.
use_venv() {
    local venv
    venv=$(venv_folder venv tests/requirements.txt)
    locked "$cache" make_venv "$venv" tests/requirements.txt
    PATH=$venv/bin:$PATH
}
