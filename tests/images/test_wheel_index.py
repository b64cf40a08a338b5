"""Why an index has no wheel for the night."""

from datetime import date, timedelta

import pytest

from lab import serve_folder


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
