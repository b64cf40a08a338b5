# shellcheck shell=bash
# Shared by the toolchain's install steps.
set -euo pipefail
shopt -s inherit_errexit

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

die() {
    echo "$*" >&2
    exit 1
}

# record NAME VALUE
record() {
    echo "$1=$2" >>"${TOOLCHAIN_ROOT:-}/etc/torchrepro/resolved.txt"
}

sha256() {
    sha256sum "$1" | cut -d ' ' -f 1
}

# fetch NAME URL FILE SHA256: an empty SHA256 means that none is known yet.
fetch() {
    local actual
    curl --fail --silent --show-error --location --retry 5 --output "$3" "$2"
    actual=$(sha256 "$3")
    [[ -z $4 || $4 == "$actual" ]] || die "$2 has the SHA-256 $actual, but the platform's config expects $4."
    record "$1.url" "$2"
    record "$1.sha256" "$actual"
}

pip_install() {
    python -m pip install --no-cache-dir --progress-bar off --root-user-action ignore "$@"
}
