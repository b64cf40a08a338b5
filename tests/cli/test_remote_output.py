import pytest

from torchrepro.cli.remote.records import _deliver
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home


def test_a_report_from_another_host_replaces_no_file_of_the_user_s(tmp_path):
    fetched, output = tmp_path / "fetched", tmp_path / "output"
    for path in (fetched / "report.html", fetched / "summary.md", output / "summary.md"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.parent.name)
    with pytest.raises(UsageError, match=r"summary\.md was not written by `report`"):
        _deliver(Home(tmp_path, tmp_path / "cache"), fetched, output)
    assert (output / "summary.md").read_text() == "output"
    (output / "summary.md").unlink()
    _deliver(Home(tmp_path, tmp_path / "cache"), fetched, output)
    assert (output / "summary.md").read_text() == "fetched"
