#!/bin/bash
# Compile again in the current folder, which build.sh has configured, and install into torch/ with no wheel.
# What upstream's script sets for CMake, such as WERROR, is in its cache by now.
set -euo pipefail

export CMAKE_PREFIX_PATH=$CONDA_PREFIX
[[ $BUILD_ENVIRONMENT != *rocm* ]] || python tools/amd_build/build_amd.py
cmake --build build --parallel "$MAX_JOBS"
cmake --install build --prefix "$PWD/torch"

# Extension modules, version.py and package data ignore the prefix, and go where scikit-build-core staged the last wheel.
staging=$(sed -n 's/^SKBUILD_PLATLIB_DIR:[A-Z]*=//p' build/CMakeCache.txt)
[[ -n $staging ]] || exit 0
mapfile -t installed <build/install_manifest.txt
for file in "${installed[@]}"; do
    name=${file#"$staging"/}
    if [[ $name != "$file" ]]; then
        # A new file that git does not ignore would fail upstream's next build. Those are copies of vendored files.
        [[ -e $name ]] || git check-ignore --quiet "$name" || continue
        if ! cmp --silent "$file" "$name"; then
            mkdir -p "$(dirname "$name")"
            cp --preserve=mode --remove-destination "$file" "$name"
        fi
        file=$PWD/$name
    fi
    echo "$file"
done >build/install_manifest.txt
