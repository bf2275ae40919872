#!/bin/sh
# Installs the missing Debian or Ubuntu packages of the named groups. On other systems it does nothing, and
# the build names what it lacks.
set -eu

# Each entry is a package, or package:program where any copy of that program will do.
entries() {
    case $1 in
    build)
        echo gcc:cc libc6-dev cmake:cmake ninja-build:ninja pkg-config:pkg-config ca-certificates \
            libjansson-dev libpcre2-dev libutf8proc-dev libssl-dev libpopt-dev libcsv-dev libxxhash-dev \
            libedit-dev libevent-dev opencl-c-headers
        # Its three flavours conflict, and any will do.
        pkg-config --exists libcurl 2>/dev/null || echo libcurl4-openssl-dev
        ;;
    test) echo gcc:gcc clang:clang libclang-rt-dev libcmocka-dev dataset-fashion-mnist libsimde-dev \
        libopenmpi-dev openmpi-bin:mpirun iproute2:ip pocl-opencl-icd ;;
    arm) echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user:qemu-aarch64 ;;
    lint) echo clang-format:clang-format clang-tidy:clang-tidy shellcheck:shellcheck ;;
    bench) echo g++:c++ libtcmalloc-minimal4 ;;
    python)
        python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv
        # torch.compile builds against Python's headers.
        command -v python3-config >/dev/null || echo python3-dev
        ;;
    *) echo "$0: there is no group \"$1\"" >&2 && exit 2 ;;
    esac
}

is_present() {
    case $1 in
    *:*) command -v "${1#*:}" >/dev/null ;;
    # Ubuntu 24.04 and Debian 13 add "t64" to some libraries' names.
    *) dpkg-query -W -f '${db:Status-Status}\n' "$1" "$1t64" 2>/dev/null | grep -qx installed ;;
    esac
}

command -v apt-get >/dev/null || exit 0
missing=
for group; do
    wanted=$(entries "$group")
    for entry in $wanted; do
        is_present "$entry" || missing="$missing ${entry%:*}"
    done
done
[ -n "$missing" ] || exit 0

sudo=
if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || { echo "As root, run: apt-get install$missing" >&2 && exit 1; }
    sudo=sudo
fi
echo "Installing:$missing"
$sudo apt-get update -qq || echo "Going on with the package lists at hand." >&2
# shellcheck disable=SC2086 # one word for each package
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 $missing
