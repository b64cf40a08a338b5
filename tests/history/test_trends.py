"""What `history` says of a test, given its nights."""

import random

import pytest
from msgspec.structs import replace

from torchrepro.history.timing import code_of, slowdowns

# The row, the night since which it is failing, and the flake rate, worst first.
ROWS = {
    "always": ("ffffff", 0, 0),
    "across_gaps": ("pf-sff", 1, 0),
    "again": ("fpppff", 4, 0),
    "after_gaps": ("pp-s-f", 5, 0),
    "then_absent": ("ppf-s-", 2, 0),
    "now_and_then": ("pfpfp-", None, 0.4),
    "on_retry": ("pkp-sp", None, 0.25),
    "cured_by_retry": ("ffffkp", None, 0.1667),
    "reverted": ("pppfpp", None, 0),
    "sound": ("pppppp", None, 0),
    "never": ("ssssss", None, 0),
}


def test_only_an_executed_test_starts_or_ends_a_streak(past):
    past.write(**{name: row for name, (row, _, _) in ROWS.items()})
    tests = past.read()
    assert [(name, test["row"], test["failing_since"], test["flake_rate"]) for name, test in tests.items()] == [
        (name, row, None if since is None else past.sha(since), rate) for name, (row, since, rate) in ROWS.items()
    ]
    assert [tests[name]["last_passed"] for name in ("always", "after_gaps")] == [None, past.sha(1)]
    assert [night["sha"] for night in past.found["nights"]] == [past.sha(night) for night in range(6)]
    assert past.found["totals"] == {"failing": 5, "flaky": 3, "slower": 0, "fixed": 1, "passing": 1, "skipped": 1}
    assert "not executed after" in past.done.stderr

    assert list(past.read("--limit=1")) == ["always", "now_and_then", "reverted", "sound", "never"]
    assert past.found["totals"]["failing"] == 5
    assert past.rows("--nights=1").keys() == ROWS.keys() - {"then_absent", "now_and_then"}


def test_each_variant_and_category_has_its_own_row_and_the_worse_of_two_results_counts(past):
    def as_variants(name):
        return {"id": "test/test_x.py::T::a", "variant": name[:4]}

    past.run(0, {"gloo": "passed", "nccl": "passed"}, as_variants)
    past.run(1, {"gloo": "passed", "nccl": "failed", "nccl_again": "passed"}, as_variants)
    past.run(1, {"a": "flaky"}, category="sgpu")
    assert past.rows() == {"a nccl": "pf", "a": "-k", "a gloo": "pp"}
    assert past.rows("--category=sgpu") == {"a": "-k"}


def test_a_file_that_failed_as_a_whole_passes_only_when_all_of_it_has(past):
    past.run(0, {"a": "failed"}, lambda _: {"id": "test/test_x.py"})
    narrowed = past.run(1, {"a": "passed"})
    narrowed.record.steps[0] = replace(narrowed.record.steps[0], argv=("python", "-k", "a"))
    narrowed.save()
    past.run(2, {"a": "passed"}, shard=(1, 2))
    past.run(3, {"a": "passed"})
    assert past.rows() == {"test/test_x.py": "f--p", "a": "-ppp"}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["test/test_x.py::T::test_add"], ["test_add"]),
        (["ADD"], ["test_add", "test_addmm"]),
        (["test_x.py::T::*mm", "T.test_sum"], ["test_addmm", "test_sum"]),
        (["test_x"], ["test_add", "test_addmm", "test_sum"]),
    ],
)
def test_a_pattern_is_an_id_or_a_part_of_one(past, patterns, expected):
    past.write(test_add="p", test_addmm="p", test_sum="p")
    assert list(past.read("--test", *patterns)) == expected


def test_wrong_requests_say_what_to_do(past):
    assert past.read() == {}
    assert "There is no full run of sample" in past.done.stderr
    past.write(a="p")
    for option, fix in {"--test=zz": "shorter part", "--category=cpus": "mean 'cpu'", "--nights=0": "a number"}.items():
        assert fix in past.machine.run("history", option, code=2).stderr


def test_a_tests_text_cannot_act_on_the_terminal(past):
    past.run(0, {"[red]a\x1b[2J\n::error::": ("failed", "\x1b]0;x\x07[bold]It broke\n::error::")})
    output = past.machine.run("history").output
    assert "T::[red]a\n" in output
    assert "[bold]It broke\n" in output
    assert not any(text in output for text in ("\x1b", "\x07", "::error::"))


def test_a_slower_test_is_told_from_slow_nights_and_a_slower_host_is_noted(past):
    chance = random.Random(0)
    for night in range(16):
        pace = 3 if night == 2 or night >= 12 else 1
        seconds = {f"steady_{number}": 1 + number for number in range(9)}
        seconds |= {
            "slower": 4 if night < 9 else 10,
            "tiny": 0.02 if night < 9 else 0.2,
            "once": 50 if night == 15 else 5,
        }
        times = {name: {"seconds": own * pace * chance.uniform(0.9, 1.1)} for name, own in seconds.items()}
        past.run(night, dict.fromkeys(seconds, "passed"), times.get)
    slower = {name: test["slower"] for name, test in past.read().items() if test["slower"]}
    before, after = pytest.approx(4, rel=0.15), pytest.approx(10, rel=0.15)
    assert slower == {"slower": {"since": past.sha(9), "before": before, "after": after}}
    (note,) = past.found["notes"]
    assert note.startswith("Most cpu tests take")
    assert past.sha(12)[:12] in note


@pytest.mark.parametrize(
    ("seconds", "since"),
    [
        ([2] * 5 + [4] * 3, 5),
        ([2] * 5 + [None, 4, None, 4, 4, None], 6),
        ([2] * 20 + [4] * 2, None),
        ([2] * 20 + [2.6] * 20, None),
        ([2] * 20 + [4] * 20 + [2] * 3, None),
        ([4] * 20 + [2] * 20, None),
        ([2, 2, 6, 2] * 6 + [6] * 3, None),
        ([2] * 10 + [60] + [2] * 10 + [4] * 5, 21),
        ([9] * 20 + [2] * 40 + [4] * 4, 60),
    ],
)
def test_a_step_must_be_large_lasting_and_unlike_the_tests_own_noise(seconds, since):
    found, _ = slowdowns([bytes([code_of(time) if time else 0]) for time in seconds])
    assert (found[0].night if found else None) == since
