"""Following a test through renames, in real repositories."""

from types import SimpleNamespace

import pytest

from lab import Upstream
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.renames import earlier_names
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.state import Home

A, B = "test/test_a.py", "test/test_b.py"
SUM = "x = torch.ones(2)\ny = x + x\nz = y.sum()\nself.assertEqual(z, 4)"
PRODUCT = "self.assertEqual(torch.ones(2).prod().item(), 1)"


def source(head="", tail="run_tests()", **classes):
    lines = [head]
    for name, tests in classes.items():
        lines += [f"class {name}(TestCase):", "    pass"]
        for test, body in tests.items():
            lines += [f"    def {test}(self):", *(f"        {line}" for line in body.splitlines())]
    return "\n".join([*lines, tail, ""])


def generic(name):
    return f"instantiate_device_type_tests({name}, globals())\nrun_tests()"


@pytest.fixture
def history(tmp_path):
    def make(*changes):
        upstream = Upstream(tmp_path / "upstream")
        upstream.path.mkdir()
        upstream.git("init", "--quiet", "--initial-branch=main")
        shas = [upstream.commit(files) for files in changes]
        mirror = Mirror(str(upstream.path), Home(tmp_path, tmp_path), SimpleNamespace(say=print))
        mirror.update()
        return CommitRange(mirror, mirror.log(shas[-1])[::-1], inputs=None, patches=None)

    return make


def test_a_chain_of_renames_and_moves_keeps_the_suffixes(history):
    others = {"test_sum_of": PRODUCT}
    commits = history(
        {A: source(Plain={"test_sum": SUM})},
        {A: source(Old={"test_sum": SUM.replace("(2)", "(2, device=device)")}, tail=generic("Old"))},
        {A: source(New={"test_sum": SUM, **others}, tail=generic("New"))},
        {"torch/x.py": ""},
        {A: source(New={"test_sum_of_ones": SUM + "\nself.assertTrue(z)", **others}, tail=generic("New"))},
        {A: None, B: source(New={"test_sum_of_ones": SUM, **others}, tail=generic("New"))},
        {B: ("run_tests()", "# Edited\nrun_tests()")},
    )
    assert earlier_names(commits, f"{B}::NewCUDA::test_sum_of_ones_cuda_float32") == [
        (5, f"{A}::NewCUDA::test_sum_of_ones_cuda_float32"),
        (4, f"{A}::NewCUDA::test_sum_cuda_float32"),
        (2, f"{A}::OldCUDA::test_sum_cuda_float32"),
        (1, f"{A}::Plain::test_sum"),
    ]
    assert earlier_names(commits, f"{B}::NewCPU::test_sum_of_cpu") == [(5, f"{A}::NewCPU::test_sum_of_cpu")]
    assert earlier_names(commits, B) == [(5, A)]
    assert earlier_names(commits, f"{B}::NewCPU::test_unknown") == []


def test_a_copy_a_replacement_and_a_late_return_are_not_renames(history):
    kept = {"test_kept": "self.check('kept')"}
    commits = history(
        {A: source(T={"test_product": PRODUCT, "test_left": SUM, **kept})},
        {A: source(T={"test_product": PRODUCT, **kept})},
        {
            A: source(T={"test_mean": PRODUCT.replace("prod", "mean"), "test_back": SUM, **kept}, U=kept),
            B: source(T=kept),
        },
    )
    for test in (f"{A}::T::test_mean", f"{A}::T::test_back", f"{A}::U::test_kept", f"{B}::T::test_kept", B):
        assert earlier_names(commits, test) == []
    assert earlier_names(commits, f"{A}::T::test_kept") == []


def test_an_imported_class_goes_by_the_file_that_runs_it(history):
    jit, part = "test/test_jit.py", "test/jit/test_part.py"
    commits = history(
        {jit: source("from jit.test_part import Part"), part: source(Part={"test_x": SUM}, tail="")},
        {part: ("test_x", "test_y")},
        {part: source(Part={}, tail=""), A: source(Own={"test_y": SUM})},
    )
    expected = [(2, f"{jit}::Part::test_y"), (1, f"{jit}::Part::test_x")]
    assert earlier_names(commits, f"{A}::Own::test_y") == expected
