"""What an index lists, and why it has no wheel for the night."""

from datetime import date, timedelta

import pytest

from lab import serve_folder
from torchrepro.images.wheel_index import versions_by_night


@pytest.mark.parametrize(
    ("days", "message"),
    [
        ([], "holds no nightly wheels of torch"),
        ([-90, -60], "no longer fed"),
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
    assert (str(night + timedelta(-60)) in reason) == (message == "no longer fed")


def test_only_nightly_wheels_of_torch_count():
    listing = """
        <a href="/whl/torch-2.14.0.dev20260819%2Bcu130-cp312-cp312-manylinux_2_28_x86_64.whl#sha256=ab">x</a><br/>
        <a href='torch-2.14.0.dev20260820-cp312-none-any.whl?signed=1'>torch-2.14.0.dev20260820-cp312-none-any.whl</a>
        <a href="torch-2.13.0-cp312-none-any.whl">a release</a>
        <a href="torch-2.14.0.dev0-cp312-none-any.whl">no date</a>
        <a href="torch-2.14.0.dev20260821-sources.tar.gz">no wheel</a>
        <a href="torch_tensorrt-2.14.0.dev20260822-cp312-none-any.whl">another project</a>
    """
    assert versions_by_night(listing) == {
        date(2026, 8, 19): "2.14.0.dev20260819+cu130",
        date(2026, 8, 20): "2.14.0.dev20260820",
    }
