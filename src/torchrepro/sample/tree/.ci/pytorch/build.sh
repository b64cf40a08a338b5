#!/bin/bash
# Build incrementally in build/ and leave one wheel in dist/.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
python -B tools/build_libtorch.py
python -B tools/build_wheel.py
