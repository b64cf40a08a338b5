"""Install RHEL packages: from UBI, or under a subscription that ends with this process.

Usage: packages.py RHEL_VERSION [OPTIONAL_PACKAGE...]. Runs on RHEL 9's own Python 3.9.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(os.environ.get("TOOLCHAIN_ROOT", "/"))

# All in UBI. BLAS is MKL, which comes with CMake and Ninja in the commit's requirements. Upstream's scripts call sudo.
PACKAGES = [
    *("gcc", "gcc-c++", "gcc-gfortran", "gdb", "lld", "make", "perl"),
    *("libatomic", "libffi-devel", "openssl-devel", "zlib-devel"),
    *("bzip2", "diffutils", "findutils", "git", "jq", "sudo", "unzip", "wget", "which", "xz"),
]
# PyTorch builds without these, and UBI does not have them all.
OPTIONAL = ["hostname", "numactl-devel", "patch", "pkgconf-pkg-config", "procps-ng", "rsync"]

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

KEY_FIX = "Check RHEL_SUBSCRIPTION_ACTIVATION_KEY and RHEL_SUBSCRIPTION_ORG_ID, or unset both to use UBI's packages."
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
        env={**os.environ, "SMDEV_CONTAINER_OFF": "1"},  # Else it refuses to register on a subscribed host.
    )
    if done.returncode:  # On success it prints only the system's identity, which does not belong in a log.
        output = done.stdout
        for value in sorted(hide, key=len, reverse=True):
            output = output.replace(value, "***")
        print(output, file=sys.stderr, flush=True)
    return done.returncode == 0


def warn(message: str) -> None:
    print(f"WARNING: {message}", file=sys.stderr, flush=True)


def install(optional: list[str], *options: str) -> bool:
    command = ["dnf", "-y", "--setopt=install_weak_deps=False", *options]
    if bundle := os.environ.get("SSL_CERT_FILE"):
        command.append(f"--setopt=sslcacert={bundle}")
    if subprocess.run([*command, "install", "--allowerasing", *PACKAGES]).returncode:
        return False
    subprocess.run([*command, "--setopt=strict=False", "install", *optional])
    return True


def install_from_the_best_source(version: str, optional: list[str], subscribed: bool, has_key: bool) -> str:
    # UBI's repositories follow the newest RHEL 9; only the subscribed ones can be held at one minor version.
    if subscribed:
        if install(optional, f"--releasever={version}", "--disablerepo=ubi-*"):
            return "subscription"
        cause = f"The subscription does not offer BaseOS and AppStream for RHEL {version}, or they failed."
        if has_key:
            sys.exit(f"Error: {cause} {KEY_FIX}")
        warn(f"{cause} Using UBI.")
    (ROOT / "etc/yum.repos.d/redhat.repo").unlink(missing_ok=True)
    if not install(optional, "--disableplugin=subscription-manager"):
        sys.exit("dnf failed on UBI's repositories. Check the network, and the platform's ca_bundle and http_proxy.")
    return "ubi"


def record(source: str, names: list[str]) -> None:
    resolved = ROOT / "etc/torchrepro/resolved.txt"
    resolved.parent.mkdir(parents=True, exist_ok=True)
    with resolved.open("a") as file:
        print(f"rpm.source={source}", file=file)
        for name in names:
            query = ["rpm", "-q", "--queryformat", "%{VERSION}-%{RELEASE}", name]
            found = subprocess.run(query, stdout=subprocess.PIPE, text=True)
            if found.returncode:
                warn(f"{name} is not to be had, so the image goes without it.")
            print(f"rpm.{name}={'none' if found.returncode else found.stdout}", file=file)


def main(version: str, *extra: str) -> None:
    key, org = secret("subscription_key"), secret("subscription_org")
    if bool(key) != bool(org):
        sys.exit("Set both RHEL_SUBSCRIPTION_ACTIVATION_KEY and RHEL_SUBSCRIPTION_ORG_ID, or neither.")
    subscribed = any(ROOT.glob("run/secrets/etc-pki-entitlement/*.pem"))  # podman mounts these on a subscribed host.
    optional = [*OPTIONAL, *extra]
    hide = [key, *filter(None, key.split(",")), org]  # Several keys may be given, and an error names one.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        if key:
            if not subscription_manager("register", f"--org={org}", f"--activationkey={key}", hide=hide):
                sys.exit(f"Error: Registration failed. {KEY_FIX}")
            os.environ["SMDEV_CONTAINER_OFF"] = "1"  # So that dnf takes this registration, and not the host's.
            subscribed = True
        record(install_from_the_best_source(version, optional, subscribed, bool(key)), ["glibc", *PACKAGES, *optional])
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
