#!/bin/bash
# Install what the commit needs to build, run and be tested.
# Usage: requirements.sh COMMIT_FOLDER [TRITON_PACKAGE [EXTRA_PACKAGE...]]
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

pip_install() {
    python -m pip install --no-cache-dir --progress-bar off --root-user-action ignore "$@"
}

install_triton() {
    local index=https://download.pytorch.org/whl version commit
    version=$(<.ci/docker/triton_version.txt)
    commit=$(<.ci/docker/ci_commit_pins/triton.txt)
    if pip_install --no-deps --index-url "$index/nightly" "$1==$version+git${commit:0:8}"; then
        record triton.source pinned
    else # Nightly wheels expire, and a new pin has none on its first day.
        echo "WARNING: no $1 wheel of commit ${commit:0:8} could be installed. Using release $version." >&2
        pip_install --no-deps --index-url "$index/test" "$1==$version"
        record triton.source release
    fi
}

cd "$1"
pins=.ci/docker/requirements-ci.txt
[[ -f $pins ]] || pins=.ci/requirements-ci.txt
[[ -f $pins ]] || die "This commit has neither .ci/docker/requirements-ci.txt nor .ci/requirements-ci.txt."

# The pins go first: the loose lists after them then add only what is missing.
pip_install --requirement "$pins"
for list in requirements-build.txt requirements.txt; do
    [[ ! -f $list ]] || pip_install --requirement "$list"
done
# The wheel is installed without its dependencies. MKL is the BLAS, and older pins leave it out.
pip_install filelock fsspec jinja2 networkx setuptools sympy typing-extensions mkl-include mkl-static "${@:3}"
[[ $# -lt 2 ]] || install_triton "$2"

python -m pip list --format freeze | while IFS='=' read -r name _ version; do
    record "pip.$name" "$version"
done
