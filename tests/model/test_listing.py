"""The index reads only the start of a record, and must learn the same as from all of it."""

import json
import shutil

import pytest

from lab import ROOT
from records import write_run
from torchrepro.model.listing import Listing, read_index
from torchrepro.model.record import PlannedJob
from torchrepro.model.run import Run, new_run_id
from torchrepro.util.state import Home


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize("style", [None, {}, {"indent": 2, "sort_keys": True}])
@pytest.mark.parametrize("is_released", [False, True])
def test_however_a_record_is_laid_out(home, style, is_released):
    if is_released:
        folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", home.runs / new_run_id())
    else:
        folder = write_run(
            home.runs, {"a": "failed"}, untrusted=True, suite="rccl", planned_jobs=(PlannedJob("cpu"),)
        ).path
    file = folder / "run.json"
    if style is not None:
        file.write_text(json.dumps(json.loads(file.read_text()), **style))
    assert read_index(home) == {folder.name: Listing.of(Run.open(folder).record, folder.name)}


def test_a_record_that_is_cut_off_anywhere_is_unreadable(home):
    run = write_run(home.runs, {"a": "failed"})
    content = (run.path / "run.json").read_bytes().rstrip()
    for length in range(0, len(content), 7):
        (run.path / "run.json").write_bytes(content[:length])
        assert read_index(home) == {run.record.id: None}
