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
DNF = """#!/bin/sh
echo "dnf $*" >>"$CALLS"
[ "$FAULT" != signal-dnf ] || { kill -TERM "$PPID"; exec sleep 30; }
[ "$FAULT" != dnf ]
"""
BOTH = {"subscription_key": KEY + "\n", "subscription_org": ORG}
HOST = {"etc-pki-entitlement/1.pem": "the host's"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def install(tmp_path, secrets, fault=""):
    files = {
        "root/usr/sbin/subscription-manager": MANAGER,
        "bin/dnf": DNF,
        "bin/rpm": "#!/bin/sh\necho rpm.gcc=11.5.0-5.el9\n",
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
    }
    done = subprocess.run([sys.executable, SCRIPT, "9.6", "sqlite"], env=env, capture_output=True, text=True)
    return done, (tmp_path / "calls").read_text().splitlines()


def test_packages_are_installed_between_registering_and_unregistering(tmp_path):
    done, (register, dnf, unregister) = install(tmp_path, BOTH)
    assert done.returncode == 0
    assert (register, unregister) == (f"register --org={ORG} --activationkey={KEY}", "unregister")
    assert {"--releasever=9.6", "gcc", "sqlite"} <= set(dnf.split())
    assert (tmp_path / "root/etc/torchrepro/resolved.txt").read_text() == "rpm.gcc=11.5.0-5.el9\n"


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("", 0),
        ("register", 1),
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


def test_a_refused_key_is_an_error_even_on_a_subscribed_host(tmp_path):
    done, calls = install(tmp_path, BOTH | HOST, "register")
    assert "Activation key '***' not found" in done.stderr
    assert [call.split()[0] for call in calls] == ["register", "unregister"]


def test_a_subscribed_host_is_used_without_touching_its_registration(tmp_path):
    done, calls = install(tmp_path, HOST)
    assert (done.returncode, [call.split()[0] for call in calls]) == (0, ["dnf"])
    assert (tmp_path / "root/run/secrets/etc-pki-entitlement/1.pem").exists()


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        ({}, "No RHEL subscription"),
        ({"subscription_key": "\n", "subscription_org": ""}, "No RHEL subscription"),
        ({"subscription_key": KEY} | HOST, "Set both"),
    ],
)
def test_missing_secrets_stop_the_build_before_anything_runs(tmp_path, secrets, message):
    done, calls = install(tmp_path, secrets)
    assert (done.returncode, calls) == (1, [])
    assert message in done.stderr
