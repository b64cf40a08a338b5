"""packages.py against stand-ins for subscription-manager, dnf and rpm, in a folder that plays the image's root."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "docker/rhel/packages.py"
KEY, ORG = "first-key,second-key", "org-0042"

MANAGER = """
import os, signal, sys, time
from pathlib import Path

root, fault, action = Path(os.environ["TOOLCHAIN_ROOT"]), os.environ["FAULT"], sys.argv[1]
with open(os.environ["CALLS"], "a") as calls:
    print(*sys.argv[1:], file=calls)
with open(os.environ["VISIBLE"], "ab") as visible:  # what `ps e` shows of this process and its parent
    for pid in os.getpid(), os.getppid():
        visible.write(Path(f"/proc/{pid}/cmdline").read_bytes() + Path(f"/proc/{pid}/environ").read_bytes())
assert os.environ["SMDEV_CONTAINER_OFF"] == "1"
for name in ("etc/pki/consumer/key.pem", "etc/pki/entitlement/1.pem", "etc/yum.repos.d/redhat.repo",
             "var/lib/rhsm/cache/owner.json", "var/log/rhsm/rhsm.log"):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    with (root / name).open("a") as file:
        print(sys.argv, file=file)
print("called with", *sys.argv)
if fault == f"signal-{action}":
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(0.3)
if fault == action:
    sys.exit("Activation key 'second-key' not found")
"""
# As strict as dnf: one unknown name fails the call, and without a subscription only UBI's packages are known.
DNF = """#!/bin/sh
echo "dnf $*" >>"$CALLS"
[ "$FAULT" != signal-dnf ] || { kill -TERM "$PPID"; exec sleep 30; }
[ "$FAULT" != dnf ] || exit 1
known=$UBI
case "$*" in *--disablerepo=ubi-*) [ "$FAULT" != only-ubi ] || exit 1; known="$UBI numactl-devel";; esac
for word in "$@"; do
    case "$word" in -*|install) continue;; esac
    case " $known " in *" $word "*) echo "$word" >>"$TOOLCHAIN_ROOT/installed"; continue;; esac
    case "$*" in *strict=False*) ;; *) echo "No match for argument: $word"; exit 1;; esac
done
"""
RPM = """#!/bin/sh
for name in "$@"; do :; done
if [ "$name" = glibc ] || grep -qxF "$name" "$TOOLCHAIN_ROOT/installed"; then printf 1-1.el9; exit; fi
echo "package $name is not installed"; exit 1
"""
UBI = (
    "bzip2 diffutils findutils gcc gcc-c++ gcc-gfortran gdb git jq libatomic libffi-devel lld make openssl-devel perl "
    "sqlite sudo unzip wget which xz zlib-devel"
)
BOTH = {"subscription_key": KEY + "\n", "subscription_org": ORG}
HOST = {"etc-pki-entitlement/1.pem": "the host's"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def install(tmp_path, secrets, fault="", **variables):
    files = {
        "root/usr/sbin/subscription-manager": MANAGER,
        "bin/dnf": DNF,
        "bin/rpm": RPM,
        "calls": "",
        "visible": "",
    } | {f"root/run/secrets/{name}": value for name, value in secrets.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}/bin:{os.defpath}",
        "TOOLCHAIN_ROOT": str(tmp_path / "root"),
        "CALLS": str(tmp_path / "calls"),
        "VISIBLE": str(tmp_path / "visible"),
        "FAULT": fault,
        "UBI": UBI,
        **variables,
    }
    done = subprocess.run([sys.executable, SCRIPT, "9.6", "sqlite"], env=env, capture_output=True, text=True)
    return done, (tmp_path / "calls").read_text().splitlines()


def resolved(tmp_path):
    return dict(line.split("=") for line in (tmp_path / "root/etc/torchrepro/resolved.txt").read_text().splitlines())


def test_packages_are_installed_between_registering_and_unregistering(tmp_path):
    done, (register, *dnf, unregister) = install(tmp_path, BOTH)
    assert done.returncode == 0
    assert (register, unregister) == (f"register --org={ORG} --activationkey={KEY}", "unregister")
    assert all("--releasever=9.6" in call for call in dnf)
    wanted = {
        "rpm.source": "subscription",
        "rpm.gcc": "1-1.el9",
        "rpm.sqlite": "1-1.el9",
        "rpm.numactl-devel": "1-1.el9",
    }
    assert wanted.items() <= resolved(tmp_path).items()


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("", 0),
        ("register", 1),
        ("only-ubi", 1),
        ("dnf", 1),
        ("unregister", 0),
        ("signal-register", 143),
        ("signal-dnf", 143),
        ("signal-unregister", 0),
    ],
)
def test_every_way_out_unregisters_and_leaves_no_secret(tmp_path, fault, code):
    done, calls = install(tmp_path, BOTH, fault)
    assert (done.returncode, calls[-1]) == (code, "unregister")
    left = {path.name for top in ("etc", "var") for path in (tmp_path / "root" / top).rglob("*") if path.is_file()}
    assert left <= {"resolved.txt"}
    visible = (tmp_path / "visible").read_text()
    assert "packages.py" in visible
    for value in (*KEY.split(","), ORG):
        assert value not in done.stdout + done.stderr + visible


def test_a_subscribed_host_is_used_without_touching_its_registration(tmp_path):
    done, calls = install(tmp_path, HOST)
    assert (done.returncode, {call.split()[0] for call in calls}) == (0, {"dnf"})
    assert resolved(tmp_path)["rpm.source"] == "subscription"
    assert (tmp_path / "root/run/secrets/etc-pki-entitlement/1.pem").exists()


@pytest.mark.parametrize(
    ("secrets", "fault", "warning"),
    [
        ({}, "", ""),
        ({"subscription_key": "\n", "subscription_org": ""}, "", ""),
        (HOST, "only-ubi", "does not offer"),
    ],
)
def test_ubi_is_enough_and_the_image_says_what_it_lacks(tmp_path, secrets, fault, warning):
    done, _ = install(tmp_path, secrets, fault)
    assert done.returncode == 0, done.stdout + done.stderr
    assert warning in done.stderr
    assert "numactl-devel" in done.stderr
    wanted = {"rpm.source": "ubi", "rpm.gcc": "1-1.el9", "rpm.sudo": "1-1.el9", "rpm.numactl-devel": "none"}
    assert wanted.items() <= resolved(tmp_path).items()


@pytest.mark.parametrize(
    ("fault", "cause"), [("register", "Activation key '***' not found"), ("only-ubi", "does not offer")]
)
def test_a_key_that_does_not_work_is_an_error(tmp_path, fault, cause):
    done, _ = install(tmp_path, BOTH, fault)
    assert (done.returncode, cause in done.stderr, "unset both" in done.stderr) == (1, True, True)
    assert not (tmp_path / "root/installed").exists()


def test_a_missing_compiler_is_not_passed_over(tmp_path):
    done, _ = install(tmp_path, {}, UBI=UBI.replace("gcc-c++", ""))
    assert done.returncode == 1
    assert "gcc-c++" in done.stdout


def test_half_of_the_secrets_stops_the_build_before_anything_runs(tmp_path):
    done, calls = install(tmp_path, {"subscription_key": KEY} | HOST)
    assert (done.returncode, calls) == (1, [])
    assert "Set both" in done.stderr


def test_dnf_gets_the_networks_ca_bundle(tmp_path):
    _, calls = install(tmp_path, {}, SSL_CERT_FILE="/given/ca.pem")
    assert {"--setopt=sslcacert=/given/ca.pem" in call for call in calls} == {True}
