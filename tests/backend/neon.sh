#!/bin/sh
# Builds test_backend for AArch64 in the folder $1, and runs it under emulation. That compares the
# NEON path with the portable one. It needs no library but the cross compiler's own.
set -eu

if ! command -v aarch64-linux-gnu-gcc >/dev/null || ! command -v qemu-aarch64 >/dev/null; then
    echo "skipped: aarch64-linux-gnu-gcc or qemu-aarch64 is missing"
    exit 77
fi
out=$1
shift
cc="aarch64-linux-gnu-gcc -std=gnu17 -Wall -Wextra -Werror -ffp-contract=off -pthread
    -D_GNU_SOURCE -DFB_HAS_CUDA=0 -Iinclude -Isrc -Itests"
mkdir -p "$out"
for kernel in accumulate multiply rows; do
    for path in "portable" "neon -DFB_CPU_NEON"; do
        # shellcheck disable=SC2086
        $cc -O2 -fno-math-errno -fno-trapping-math -DFB_CPU_PATH=$path \
            -c "src/backend/cpu/kernels/$kernel.c" -o "$out/$kernel-${path%% *}.o"
    done
done
$cc -O1 "$out"/*.o src/backend/*.c src/backend/cpu/*.c src/backend/fixture/*.c tests/backend/*.c \
    src/base/buffer.c src/base/error.c src/base/file.c src/base/gang.c src/base/path.c \
    src/base/system.c src/base/workers.c -ffunction-sections -Wl,--gc-sections -lm -o "$out/test_backend"
qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/test_backend" "$@"
