#!/bin/bash
# Unpack ROCm at ROCM_PATH. Unlike AMD's package names, the archive's name fixes the patch level.
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

url=https://repo.amd.com/rocm/tarball-multi-arch/therock-dist-linux-multiarch-$ROCM_VERSION.tar.gz
fetch rocm "$url" "$scratch/rocm.tar.gz" "$ROCM_SHA256"
mkdir -p "$ROCM_PATH"
tar --extract --no-same-owner --file "$scratch/rocm.tar.gz" --directory "$ROCM_PATH"

# Found missing now, these cost seconds; found by the compile or by run_test.py, hours.
needed=(bin/{hipcc,rocminfo} lib/{libamdhip64.so,librccl.so,rocm_sysdeps/include} share/amd_smi/amdsmi)
for path in "${needed[@]/#/$ROCM_PATH/}" "$HIP_DEVICE_LIB_PATH/ocml.bc"; do
    [[ -e $path ]] || die "ROCm $ROCM_VERSION has no $path: the layout of $url is not the expected one."
done
# torch.cuda asks amdsmi about the GPUs. It finds its library relative to its own folder, so it must stay there.
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$ROCM_PATH/share/amd_smi" >"$packages/amdsmi.pth"
record rocm.version "$ROCM_VERSION"
