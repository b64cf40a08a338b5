#!/bin/bash
# Install Miniforge, and create the environment at CONDA_PREFIX.
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

base=${CONDA_PREFIX%/envs/*}
release=https://github.com/conda-forge/miniforge/releases/download/$MINIFORGE_VERSION
fetch miniforge "$release/Miniforge3-$MINIFORGE_VERSION-Linux-x86_64.sh" "$scratch/miniforge.sh" "$MINIFORGE_SHA256"

# The image already names the environment as active, and it does not exist yet.
prefix=$CONDA_PREFIX
unset CONDA_PREFIX CONDA_DEFAULT_ENV
bash "$scratch/miniforge.sh" -b -p "$base"
# RHEL's libstdc++ is too old for conda-forge's Open MPI.
"$base/bin/conda" create --yes --prefix "$prefix" --override-channels --channel conda-forge \
    "python=$PYTHON_VERSION" "ccache=$CCACHE_VERSION" openmpi=5 libstdcxx-ng pip
"$base/bin/conda" list --prefix "$prefix" --export | while IFS='=' read -r name version; do
    [[ $name == '#'* ]] || record "conda.$name" "$version"
done
"$base/bin/conda" clean --yes --all
