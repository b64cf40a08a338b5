"""A later commit is compiled with an earlier one taken out, to show that the earlier one's break lasts."""

from math import inf

import pytest

from knobs import BROKEN, knob, native, other_native, python
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.view import describe
from torchrepro.search.posterior import Tally

SOFTMAX = "aten/src/ATen/native/SoftMax.cpp"
SOFTMAX_TEST = "test/test_nn.py::TestNN::test_softmax_large_logits"


def without(commit, at):
    return Point(at, at, built_like=at, reverted=commit)


def compiles(prober):
    return [step.outcome for step in prober.bisection.recorder.record.steps if step.kind == "compile"]


def test_both_the_python_and_the_native_part_are_taken_out_and_the_image_is_kept(scripted, probing):
    commits = scripted.history(native("a") | python("a"), other_native())
    point, own = without(1, 2), Point(2, 2, built_like=2)

    def first(prober):
        assert prober.may_revert(1, 2) and prober.needs_compile(point)
        assert describe(prober.commit_range, point) == f"{commits[2][:12]} with {commits[1][:12]} undone, compiled"
        assert prober.run_anew([point]) == [Tally(good=1)]
        assert prober.needs_compile(own) and prober.bisection.budget.compiles == 1
        assert prober.run_anew([Point(2, 2), own]) == [Tally(bad=1)] * 2

    def again(prober):
        assert not prober.needs_compile(point) and prober.cost(point) < inf
        assert prober.cost(without(2, 2)) == inf

    probing(scripted, commits, knob("a"), first)
    probing(scripted, commits, knob("a"), again, "--max-compiles=0")


def test_a_conflict_or_a_link_cannot_be_taken_out(scripted, probing):
    commits = scripted.history(native("a"), native("a", 2))
    (scripted.upstream.path / "aten/link.h").symlink_to("src/ATen/native/Kernel.h")
    commits += [scripted.upstream.commit(other_native()), scripted.upstream.commit(other_native())]

    def act(prober):
        assert [prober.may_revert(commit, 4) for commit in (1, 2, 3)] == [False, True, False]
        assert prober.seen(without(1, 4)).is_untestable and prober.cost(without(1, 4)) == inf

    probing(scripted, commits, knob("a"), act)


def test_a_revert_that_does_not_compile_is_untestable_and_keeps_the_tree(either, probing):
    commits = either.history({BROKEN: "}"}, {BROKEN: None} | native("a"), other_native())

    def act(prober):
        prober.run(Point(3, 3))
        before = len(compiles(prober))
        prober.run(without(2, 3))
        assert prober.seen(without(2, 3)).is_untestable and compiles(prober)[before:] == ["failed"]
        assert not prober.seen(Point(3, 3, built_like=3)).is_untestable

    probing(either, commits, knob("a"), act)


@pytest.mark.slow
def test_a_revert_is_merged_with_later_edits_and_built_with_no_wheel(host, probing):
    later = {SOFTMAX: ("#include", "// Later.\n#include")}
    commits = host.history({SOFTMAX: ("self[i] - largest", "self[i]")}, later)
    host.build(commits[2])

    def act(prober):
        assert prober.run_anew([Point(2, 2), without(1, 2)]) == [Tally(bad=1), Tally(good=1)]
        assert "install" not in {step.kind for step in prober.bisection.recorder.record.steps}

    probing(host, commits, SOFTMAX_TEST, act)
