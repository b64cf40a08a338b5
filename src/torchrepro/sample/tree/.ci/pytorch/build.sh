#!/bin/bash
# Build incrementally in build/ and leave one wheel in dist/.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
if [[ ${BUILD_ENVIRONMENT:-} == *rocm* ]]; then
  python -B tools/amd_build/build_amd.py
fi
python -B tools/build_libtorch.py
python -B tools/build_wheel.py
