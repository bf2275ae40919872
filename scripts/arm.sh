#!/bin/sh
# Cross-compiles for 64-bit Arm, and checks the kernels and the golden digests under qemu-user.
# Usage: arm.sh FOLDER, which keeps Debian's arm64 libraries. Nothing is installed for that architecture.
set -eu
root=$1
libraries="libjansson-dev libpcre2-dev libutf8proc-dev libssl-dev libpopt-dev libcsv-dev libcurl4-openssl-dev
    libxxhash-dev opencl-c-headers libevent-dev libedit-dev libcmocka-dev libc6-dev"

if [ "$(cat "$root/packages" 2>/dev/null)" != "$libraries" ]; then
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    : >"$root/apt/status"
    apt="apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDebug::NoLocking=1
        -oAPT::Sandbox::User=$(id -un) -oDir::State=$root/apt -oDir::State::status=$root/apt/status
        -oDir::Cache=$root/apt"
    # shellcheck disable=SC2086 # lists of words
    $apt update && $apt install --download-only --no-install-recommends $libraries
    for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
    # Links to /lib must stay inside the folder.
    find "$root" -lname '/*' | while read -r link; do ln -sfn "$root$(readlink "$link")" "$link"; done
    rm -r "${root:?}/apt"
    echo "$libraries" >"$root/packages"
fi

export QEMU_LD_PREFIX="$root" PKG_CONFIG_SYSROOT_DIR="$root"
export PKG_CONFIG_LIBDIR="$root/usr/lib/aarch64-linux-gnu/pkgconfig:$root/usr/share/pkgconfig"
cmake -B build/arm -G Ninja --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_SYSROOT="$root" -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
    -DCMAKE_C_FLAGS_RELEASE=-O2 -DISOBIT_CUDA=OFF -DISOBIT_MPI=OFF
cmake --build build/arm -j "${JOBS:-2}" --target command test_ops test_layers test_sampling test_arith

# The emulator is too slow for every case at every change. These reach each kernel; ARM_CASES=/ runs all.
arm="qemu-aarch64 -cpu max"
for case in ${ARM_CASES:-linear/odd linear/few_rows x16/linear/non_finite neon/x8/linear/non_finite \
    x16/rms_norm/one_block x16/head_norm/odd x16/swiglu/odd neon/x8/swiglu/odd x16/map/odd \
    x16/attention/non_finite x16/train/lora_odd infer/heads_160}; do
    $arm build/arm/test_ops "$case"
done
$arm build/arm/test_arith
$arm build/arm/test_layers "${ARM_CASES:-neon/x16/}"
$arm build/arm/test_sampling "${ARM_CASES:-neon/x16/blocks}"

# Three processors: with i8mm, with dot products alone, and with neither.
for cpu in max neoverse-n1 cortex-a72; do
    tests/golden.sh qemu-aarch64 -cpu $cpu build/arm/isobit | diff tests/fixtures/golden.txt -
done
echo "Arm gives the golden digests."
