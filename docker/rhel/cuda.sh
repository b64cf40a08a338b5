#!/bin/bash
# Install CUDA and its libraries with the commit's own installers, which hold their versions.
# Usage: cuda.sh FOLDER, which holds the installers and ci_commit_pins/.
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

cd "$1"
record cuda.installer.sha256 "$(sha256 install_cuda.sh)"
bash install_cuda.sh "$CUDA_VERSION" ||
    die "This commit's install_cuda.sh failed. Commits that are too old or too new do not offer CUDA $CUDA_VERSION."

version=$("$CUDA_HOME/bin/nvcc" --version | sed -n 's/.*release .*, V//p')
[[ $version == "$CUDA_VERSION".* ]] || die "Expected CUDA $CUDA_VERSION, but nvcc reports '$version'."
record cuda.nvcc "$version"
for library in cudnn nccl cusparseLt nvshmem_host; do
    # The file behind the link carries the full version in its name.
    file=$(readlink -e "$CUDA_HOME/lib64/lib$library.so") || file=none
    record "cuda.$library" "${file##*/}"
done

if [[ -f install_magma_conda.sh ]]; then
    bash install_magma_conda.sh "$CUDA_VERSION"
    record cuda.magma.installer.sha256 "$(sha256 install_magma_conda.sh)"
else
    echo "This commit has no install_magma_conda.sh, so tests that need MAGMA will be skipped." >&2
    record cuda.magma none
fi
