"""What an index lists, and why it has no wheel for the night."""

from datetime import date, timedelta

import pytest

from lab import outcomes, serve_folder
from nightly_index import NightlyIndex, cut_nightly, rewritten, use_index
from torchrepro.images.package_index import files_in
from torchrepro.images.wheel_index import nightly_wheels


@pytest.mark.parametrize(
    ("days", "message"),
    [
        ([], "holds no nightly wheels of torch"),
        ([-90, -60], "seems to be retired"),
        ([-2, -1], "not be out yet"),
        ([-60, 1], "failed to build"),
        ([30, 31], "expired"),
    ],
)
def test_a_missing_wheel_is_explained_by_what_the_index_has(new_machine, upstream, tmp_path, days, message):
    night = date.fromisoformat(upstream.git("log", "-1", "--format=%s", "nightly")[:10])
    (tmp_path / "index/torch").mkdir(parents=True)
    for day in days:
        (tmp_path / f"index/torch/torch-2.14.0.dev{night + timedelta(day):%Y%m%d}+cpu-py3-none-any.whl").touch()
    machine = new_machine(upstream.path)
    with serve_folder(tmp_path / "index") as url:
        machine.configure(wheel={"index": url})
        reason = machine.inspect("build", "--engine=host", code=3)["reason"]
    assert message in reason
    assert (str(night + timedelta(-60)) in reason) == (message == "seems to be retired")


def test_only_nightly_wheels_of_torch_count():
    listing = """
        <a href="/whl/torch-2.14.0.dev20260819%2Bcu130-cp312-cp312-manylinux_2_28_x86_64.whl#sha256=ab">x</a><br/>
        <a href='torch-2.14.0.dev20260820-cp312-none-any.whl?signed=1'>torch-2.14.0.dev20260820-cp312-none-any.whl</a>
        <a href="torch-2.13.0-cp312-none-any.whl">a release</a>
        <a href="torch-2.14.0.dev0-cp312-none-any.whl">no date</a>
        <a href="torch-2.14.0.dev20260821-sources.tar.gz">no wheel</a>
        <a href="torch_tensorrt-2.14.0.dev20260822-cp312-none-any.whl">another project</a>
    """
    wheels = nightly_wheels(files_in(listing, "https://index.invalid/torch/", "torch"))
    assert [(wheel.night, wheel.version) for wheel in wheels] == [
        (date(2026, 8, 19), "2.14.0.dev20260819+cu130"),
        (date(2026, 8, 20), "2.14.0.dev20260820"),
    ]


@pytest.mark.parametrize(
    ("tag", "engine", "steps"),
    [
        ("cp313-none-macosx_11_0_arm64", "podman", []),
        ("cp313-cp313-win_amd64", "host", []),
        ("cp313-cp313-manylinux_2_28_s390x", "podman", []),
        ("cp27-cp27mu-any", "host", ["toolchain"]),
    ],
)
def test_a_wheel_for_another_system_or_python_is_not_the_nights(new_machine, upstream, tmp_path, tag, engine, steps):
    night = upstream.git("log", "-1", "--format=%s", "nightly")[:10].replace("-", "")
    (tmp_path / "index/torch").mkdir(parents=True)
    (tmp_path / f"index/torch/torch-2.14.0.dev{night}-{tag}.whl").touch()
    machine = new_machine(upstream.path)
    machine.program("podman", "echo podman version 5.0.0")  # It is asked for no more than that.
    with serve_folder(tmp_path / "index") as url:
        machine.configure(wheel={"index": url})
        record = machine.inspect("build", "--engine", engine, code=3)
    assert (f"are for {tag}, not for" in record["reason"], list(outcomes(record))) == (True, steps)


@pytest.mark.slow
def test_the_newest_index_that_is_active_is_found_unless_a_version_names_one(new_machine, upstream, tmp_path):
    arches = 'CUDA_ARCHES = [\n    "13.2",\n    "13.4",  # Not "13.8".\n    "13.6",\n]\nROCM_ARCHES = ["14.1"]\n'
    upstream.commit({".github/scripts/generate_binary_build_matrix.py": arches})
    upstream.git("branch", "--delete", "--force", "nightly")
    cut_nightly(upstream, "2026-09-01")
    (wheel,) = NightlyIndex(tmp_path / "made").publish_nights(upstream).values()
    for variant in ("cu130", "cu132", "cu134", "cu138"):  # 13.6 has not begun.
        version = f"2.14.0.dev20260901+{variant}"
        rewritten(wheel, tmp_path / "index" / variant / "torch", version, upstream.git("rev-parse", "nightly"))
    machine = new_machine(upstream.path)
    with serve_folder(tmp_path / "index") as url:
        use_index(machine, url + "/{cuda}")
        assert machine.inspect("build", "--engine=host")["image"]["wheel"] == "2.14.0.dev20260901+cu134"
        older = ("--engine=host", "--sha", "2.14.0.dev20260901+cu132")
        assert "There is no sample image" in machine.run("sanity", *older, code=2).stderr
        record = machine.inspect("build", *older)
        assert (record["image"]["wheel"], older[2] in record["reproduce"]) == (older[2], True)
        mixed = ("--good=2.14.0.dev20260901+cu132", "--bad=2.14.0.dev20260901+cu134", "--command=true")
        assert "is for CUDA 13.4" in machine.run("bisect", "--engine=host", *mixed, code=2).stderr

        cut_nightly(upstream, "2026-09-02")  # Its build for 13.4 failed, which is no reason to test 13.2.
        rewritten(
            wheel, tmp_path / "index/cu132/torch", "2.14.0.dev20260902+cu132", upstream.git("rev-parse", "nightly")
        )
        assert "cu134 has no wheel" in machine.inspect("build", "--engine=host", code=3)["reason"]
