"""Real podman, on a store of the test's own."""

import shutil
import time
from contextlib import suppress

import psutil

from lab import wait_for
from torchrepro.engine.lease import Lease
from torchrepro.upkeep.holds import hold, release

EVERYTHING = ("--max-size", "1b")
TOOLCHAIN = "localhost/torchrepro-toolchain:sample-0123"


def commit_image(machine, digit):
    sha = digit * 40
    image = machine.image(f"torchrepro-sample:{sha}", TOOLCHAIN, kind="commit", commit=sha, platform="sample")
    machine.use(image)
    return image


def test_only_our_idle_images_go(keeper):
    toolchain = keeper.image(TOOLCHAIN, "base", kind="toolchain")
    idle, held, retagged, built_on, in_use, noted = (commit_image(keeper, digit) for digit in "123456")
    keeper.podman("tag", idle, "registry.invalid/ci:sample_nightly_main_git1111111")
    keeper.podman("tag", retagged, "keep:3333333")
    theirs = {keeper.image("their-app", built_on), keeper.image(None, built_on), keeper.image(None, toolchain)}
    keeper.podman("create", "--name", "their-shell", in_use, "/pause")
    hold(keeper.state, "search", [held])
    lease = Lease(keeper.state)
    lease.note_image(noted)
    keeper.image(None, "base", kind="record")
    before = keeper.images()
    assert keeper.gc() == set()
    assert len(keeper.gc(*EVERYTHING, "--dry-run")) == 1 and keeper.images() == before
    keeper.gc(*EVERYTHING)
    assert before - keeper.images() == {idle}

    release(keeper.state, "search")
    lease.release()
    keeper.podman("rm", "their-shell")
    keeper.podman("rmi", "--no-prune", *theirs, "keep:3333333")
    keeper.gc(*EVERYTHING)
    assert keeper.images() == {keeper.base}


def test_two_state_folders_on_one_store_each_keep_their_own(keeper):
    other = type(keeper)(keeper.path / "other", env={"CONTAINERS_STORAGE_CONF": keeper.env["CONTAINERS_STORAGE_CONF"]})
    keeper.image(TOOLCHAIN, "base", kind="toolchain")
    mine, shared, held = (commit_image(keeper, digit) for digit in "123")
    theirs = commit_image(other, "4")
    assert keeper.gc(*EVERYTHING, "--dry-run") == {f"localhost/torchrepro-sample:{digit * 40}" for digit in "123"}

    other.use(shared)
    hold(other.state, "search", [held])
    other.run("finish", code=None)  # Any command that uses podman makes its state folder known.
    before = keeper.images()
    keeper.gc(*EVERYTHING)
    assert before - keeper.images() == {mine}
    other.gc(*EVERYTHING)
    assert before - keeper.images() == {mine, shared, theirs}
    release(other.state, "search")
    other.gc(*EVERYTHING)
    assert keeper.images() == {keeper.base}


def test_an_image_that_no_known_state_folder_has_used_goes_after_thirty_days(keeper):
    context = keeper.dockerfile("FROM base\nLABEL torchrepro.kind=toolchain")
    for name, days in ((TOOLCHAIN, 29), (f"{TOOLCHAIN}4", 31)):
        keeper.podman("build", "--layers=false", f"--timestamp={time.time() - days * 86400:.0f}", "-t", name, context)
    assert keeper.gc(*EVERYTHING) == {f"{TOOLCHAIN}4"}


def test_containers_go_only_when_their_job_is_over(keeper):
    live = Lease(keeper.state)
    live.note_run("none")
    (keeper.home / "live" / "0123abcd").mkdir()
    (keeper.home / "live" / "0123abcd.lock").touch()
    for name, owner in (("killed", "0123abcd"), ("elsewhere", "elsewhere")):
        keeper.podman("run", "-d", f"--name={name}", f"--label=torchrepro.owner={owner}", "base", "/pause", "-P")
    for name, owner in (("live", live.owner), ("theirs", "none"), ("stopped", "elsewhere")):
        keeper.podman("create", f"--name={name}", f"--label=torchrepro.owner={owner}", "base", "/pause")
    assert keeper.gc(*EVERYTHING) == {"killed"}
    time.sleep(1)
    assert keeper.gc("--older-than", "1s") == {"stopped"}
    assert keeper.container_names() == {"elsewhere", "live", "theirs"}
    live.release()


def is_pause(process):
    with suppress(psutil.NoSuchProcess):
        return process.name() == "pause"


def build_until_killed(machine, text, meanwhile=lambda: None):
    with machine.started("podman", "build", "--layers", "--force-rm", machine.dockerfile(text)) as started:
        build = psutil.Process(started.pid)
        try:
            wait_for(lambda: any(map(is_pause, build.children(recursive=True))))
            meanwhile()
        finally:
            for process in [build, *build.children(recursive=True)]:
                process.kill()


def test_the_containers_of_an_interrupted_build_go_and_other_people_s_stay(keeper):
    keeper.image(TOOLCHAIN, "base", kind="toolchain", recipe="other")
    wait = 'ENV STEP=1\nRUN ["/pause", "-P"]\n'
    build_until_killed(keeper, f"FROM base\n{wait}")
    build_until_killed(keeper, f"FROM {TOOLCHAIN}\n{wait}")
    theirs, images = keeper.container_names(), keeper.images()

    def gc_leaves_a_running_build():
        assert keeper.gc(*EVERYTHING) == set()

    build_until_killed(keeper, f"FROM base\nLABEL torchrepro.kind=toolchain\n{wait}", gc_leaves_a_running_build)
    keeper.podman("container", "prune", "--force")
    assert keeper.container_names() > theirs
    wait_for(lambda: keeper.gc(*EVERYTHING))  # Any build of this user, as by another test, puts it off.
    assert (keeper.container_names(), keeper.images()) == (theirs, images)


def services(machine):
    def is_ours(process):
        return (process.info["environ"] or {}).get("TORCHREPRO_HOME") == str(machine.home)

    return [p for p in psutil.process_iter(["environ", "cmdline"]) if is_ours(p) and "service" in p.info["cmdline"]]


def test_the_user_s_socket_is_used_only_if_it_serves_the_same_store(keeper):
    keeper.use(keeper.image(TOOLCHAIN, "base", kind="toolchain"))
    other = type(keeper)(keeper.path / "other")
    other.own_store()
    calls, socket = keeper.path / "calls", keeper.run_root / "api.sock"
    with keeper.started("podman", "system", "service", "--time=60", f"unix://{socket}"):
        wait_for(socket.exists)
        for machine, found, private in ((keeper, {TOOLCHAIN}, False), (other, set(), True)):
            # podman's command line would follow CONTAINER_HOST too.
            machine.program("podman", f'echo "$@" >> {calls}; unset CONTAINER_HOST; exec {shutil.which("podman")} "$@"')
            machine.env["CONTAINER_HOST"] = f"unix://{socket}"
            assert machine.gc(*EVERYTHING, "--dry-run") == found
            assert ("system service" in calls.read_text()) == private
        assert services(keeper) and not services(other)
    other.clean_up()
