#!/bin/bash
# Unpack ROCm at ROCM_PATH. Unlike AMD's package names, the archive's name fixes the patch level.
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

url=https://repo.amd.com/rocm/tarball-multi-arch/therock-dist-linux-multiarch-$ROCM_VERSION.tar.gz
fetch rocm "$url" "$scratch/rocm.tar.gz" "$ROCM_SHA256"
mkdir -p "$ROCM_PATH"
tar --extract --no-same-owner --file "$scratch/rocm.tar.gz" --directory "$ROCM_PATH"

# Found missing now, these cost seconds; found by the compile or by run_test.py, hours.
for path in "$ROCM_PATH"/{bin/hipcc,bin/rocminfo,lib/libamdhip64.so,lib/librccl.so} "$HIP_DEVICE_LIB_PATH/ocml.bc"; do
    [[ -e $path ]] || die "ROCm $ROCM_VERSION has no $path: the layout of $url is not the expected one."
done
record rocm.version "$ROCM_VERSION"
