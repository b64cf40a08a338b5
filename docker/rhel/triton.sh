#!/bin/bash
# Install the Triton that the commit pins, or else fall back to the release of that version.
# Usage: triton.sh COMMIT_FOLDER PACKAGE
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

index=https://download.pytorch.org/whl
version=$(<"$1/.ci/docker/triton_version.txt")
commit=$(<"$1/.ci/docker/ci_commit_pins/triton.txt")
if pip_install --no-deps --index-url "$index/nightly" "$2==$version+git${commit:0:8}"; then
    record triton.source pinned
else # Nightly wheels expire, and a new pin has none on its first day.
    pip_install --no-deps --index-url "$index/test" "$2==$version"
    record triton.source release
    record fallback.triton "$2 is release $version, as no wheel of the pinned commit ${commit:0:8} could be installed."
fi
