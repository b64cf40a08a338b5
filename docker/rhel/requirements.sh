#!/bin/bash
# Install what the commit needs to build, run and be tested.
# Usage: requirements.sh COMMIT_FOLDER [EXTRA_PACKAGE...]
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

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
pip_install filelock fsspec jinja2 networkx setuptools sympy typing-extensions mkl-include mkl-static "${@:2}"

python -m pip list --format freeze | while IFS='=' read -r name _ version; do
    record "pip.$name" "$version"
done
