"""Install RHEL packages under a subscription that ends with this process.

Usage: packages.py RHEL_VERSION [EXTRA_PACKAGE...]. Runs on RHEL 9's own Python 3.9.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(os.environ.get("TOOLCHAIN_ROOT", "/"))

# All in BaseOS or AppStream. BLAS is MKL, which comes with CMake and Ninja in the commit's requirements.
PACKAGES = [
    *("gcc", "gcc-c++", "gcc-gfortran", "gdb", "lld", "make", "patch", "perl", "pkgconf-pkg-config"),
    *("libatomic", "libffi-devel", "numactl-devel", "openssl-devel", "zlib-devel"),
    *("bzip2", "diffutils", "findutils", "git", "hostname", "jq", "procps-ng", "rsync", "unzip", "wget", "which", "xz"),
]

# Where the identity, its certificates or the requests that carried the key end up.
TRACES = [
    "etc/pki/consumer/*",
    "etc/pki/entitlement/*",
    "etc/yum.repos.d/redhat.repo",
    "var/cache/dnf/**/*",
    "var/lib/rhsm/**/*",
    "var/log/dnf*",
    "var/log/rhsm/**/*",
]

# subscription-manager takes the key only as an option, and any user of the host can read a command line.
# It is a Python script, so its options can arrive on stdin and be put into sys.argv instead.
LAUNCHER = "import json, runpy, sys; sys.argv = json.load(sys.stdin); runpy.run_path(sys.argv[0], run_name='__main__')"

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def secret(name: str) -> str:
    path = ROOT / "run/secrets" / name
    return path.read_text().strip() if path.is_file() else ""


def subscription_manager(*arguments: str, hide: list[str]) -> bool:
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER],
        input=json.dumps([str(ROOT / "usr/sbin/subscription-manager"), *arguments]),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:  # On success it prints only the system's identity, which does not belong in a log.
        output = done.stdout
        for value in sorted(hide, key=len, reverse=True):
            output = output.replace(value, "***")
        print(output, file=sys.stderr, flush=True)
    return done.returncode == 0


def install(version: str, extra: list[str]) -> None:
    packages = PACKAGES + extra
    # UBI's repositories follow the newest RHEL 9; only the subscribed ones can be held at one minor version.
    options = ["-y", f"--releasever={version}", "--disablerepo=ubi-*", "--setopt=install_weak_deps=False"]
    if subprocess.run(["dnf", *options, "install", "--allowerasing", *packages]).returncode:
        sys.exit(f"dnf failed. The subscription must offer BaseOS and AppStream for RHEL {version}.")
    resolved = ROOT / "etc/torchrepro/resolved.txt"
    resolved.parent.mkdir(parents=True, exist_ok=True)
    with resolved.open("a") as file:
        query = ["rpm", "-q", "--queryformat", r"rpm.%{NAME}=%{VERSION}-%{RELEASE}\n", "glibc", *packages]
        subprocess.run(query, stdout=file, check=True)


def main(version: str, *extra: str) -> None:
    key, org = secret("subscription_key"), secret("subscription_org")
    if bool(key) != bool(org):
        sys.exit("Set both RHEL_SUBSCRIPTION_ACTIVATION_KEY and RHEL_SUBSCRIPTION_ORG_ID, or neither.")
    # podman mounts these on a subscribed host.
    if not key and not any(ROOT.glob("run/secrets/etc-pki-entitlement/*.pem")):
        sys.exit(
            "No RHEL subscription. Set RHEL_SUBSCRIPTION_ACTIVATION_KEY and RHEL_SUBSCRIPTION_ORG_ID, "
            "or build on a subscribed host."
        )
    hide = [key, *filter(None, key.split(",")), org]  # Several keys may be given, and an error names one.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        if key:
            os.environ["SMDEV_CONTAINER_OFF"] = "1"  # Else it refuses to register on a subscribed host.
            if not subscription_manager("register", f"--org={org}", f"--activationkey={key}", hide=hide):
                sys.exit("Registration failed. Check RHEL_SUBSCRIPTION_ACTIVATION_KEY and RHEL_SUBSCRIPTION_ORG_ID.")
        install(version, list(extra))
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # Tried after a failed registration too, which may have got as far as creating the system.
        if key and not subscription_manager("unregister", hide=hide):
            print("Could not unregister. If this build's system is in the Red Hat console, remove it.", file=sys.stderr)
        for path in [path for pattern in TRACES for path in ROOT.glob(pattern) if not path.is_dir()]:
            path.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
