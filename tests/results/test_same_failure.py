"""Another failure of the same test is a new one, and a steady failure is not."""

import pytest
from msgspec.structs import replace

from lab import case_file
from records import write_run
from torchrepro.model.record import Case
from torchrepro.results.cases import BRIEF_MESSAGE, ONLY_IN_LOG, TOO_MANY
from torchrepro.results.signature import can_search_between, same_failure
from torchrepro.util.text import shorten

TEST = "test/test_x.py::T::test_it"
LONG = "RuntimeError: the kernel that adds two tensors gave up after 1234.56 ms, at 0x7f12345678 in /tmp/tmpabcdefgh/x"


def failed(message, attempt="failed", details=""):
    return Case(TEST, "failed", (attempt,), 0, message=message, details=details)


def crashed(how):
    return failed(f"The process crashed in this test, {how}.", "crashed")


def wrapped(inner):
    cause = f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n{inner}\n'
    details = f"{cause}\nThe above exception was the direct cause of the following exception:\n"
    return failed("Exception: Caused by sample input at index 3: SampleInput(input=Tensor[size=(5,)])", details=details)


@pytest.mark.parametrize(
    ("template", "one", "other"),
    [
        ("AssertionError: {} != 2", "0.12345", "-3e-05"),
        ("RuntimeError: <Foo object at {}> is gone", "0x7f3a5c0012d0", "0x55d1...ab0"),
        ("RuntimeError: not in 2.6.0a0+git{}", "abc1234", "fedcbaf"),
        ("RuntimeError: no answer in {}", "987ms", "1.25s"),
        ("OutOfMemoryError: Tried to allocate {}", "512.00 MiB", "1.50 GiB"),
        ("RuntimeError: worker_{} (pid{}) left", "4711", "98213"),
        ("OSError: cannot open '{}/model.pt'", "/scratch/me/tmpq_wertyu", "/scratch/me/tmp8hk2zz0a"),
        ("OSError: unable to open </torch_{}>", "12_3456789_0", "987_11111111_23"),
        ("KeyError: '{}'", "3f2b8c1e-abcd-4bcd-9a1f-0c2d4e6f8a1b", "aabbccdd-0f0f-4eee-beef-aaaaaaaaaaaa"),
        ("RuntimeError: late at {}", "2026-01-02T03:04:05.678Z", "2026-11-12T13:14:15Z"),
        ("RuntimeError: no kernel {}", "c" + "abcde234" * 6 + "xyz", "c" + "zyxwv765" * 6 + "abc"),
        ("AssertionError: tensor([[{}]]) is wrong", " 0.1, -0.2], [3.0,  4.5", "-0.123,  0.2], [-3.0, 4.5"),
        ("AssertionError: tensor([[{}]]) is wrong", "0.123], [" * 300, "-1e-3, 5], [" * 300),
        ("AssertionError: Lists differ: [{}] != [1]", "0.12[45 chars]3, 0.4", "0.5, 0.25"),
        ("Exception: Caused by sample input at index {}", "0: SampleInput(a=True)", "7: SampleInput(a=False)"),
        ("AssertionError: {}", "#x1B[31mred#x1B[0m", "red"),
    ],
    ids=lambda value: value[:30],
)
def test_what_varies_from_run_to_run_makes_no_new_failure(template, one, other):
    assert same_failure(*(failed(template.replace("{}", value)[:2000]) for value in (one, other)))


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (failed("AssertionError: 2 != 1"), crashed("with exit code -11 (SIGSEGV)"), False),
        (failed("AssertionError: 2 != 1"), failed("Timed out after 2 h.", "timed-out"), False),
        (failed("AssertionError: 2 != 1"), failed("TypeError: 2 != 1"), False),
        (failed("KeyError: 'weight'"), failed("KeyError: 'bias'"), False),
        (failed("TypeError: got float32"), failed("TypeError: got float64"), False),
        (failed("TypeError: no"), failed("TypeError: no such thing"), False),
        (crashed("with exit code -6 (SIGABRT)"), crashed("with exit code -11 (SIGSEGV)"), False),
        (wrapped("AssertionError: not close"), wrapped("RuntimeError: no kernel"), False),
        (failed(shorten(LONG, BRIEF_MESSAGE)), failed("KeyError: 1"), False),
        (failed(ONLY_IN_LOG), crashed("without a report"), False),
        # What only one of the two records knows decides nothing.
        (crashed("without a report"), crashed("with exit code -11 (SIGSEGV)"), True),
        (replace(wrapped("KeyError: 1"), details=""), wrapped("KeyError: 1"), True),
        (failed(shorten(LONG, BRIEF_MESSAGE)), failed(LONG), True),
        (failed(TOO_MANY), failed(LONG), True),
        (failed(ONLY_IN_LOG), failed(LONG), True),
    ],
)
def test_failures_differ_by_their_ending_their_signal_and_their_error(one, other, is_same):
    assert same_failure(one, other) == same_failure(other, one) == is_same


NOT_EQUAL = "AssertionError: Scalars are not equal!\n\nExpected 1 but got {}.\n\nTo execute this test, run 3"


@pytest.mark.parametrize(
    ("template", "one", "other", "is_same"),
    [
        ("AssertionError: {} != 1", "2", "7", False),
        (NOT_EQUAL, "2", "7", False),
        ("AssertionError: tensor([{}]) is wrong", "1.0, 2.0", "1.0, nan", False),
        ("InductorError: IndexError: index {} is out of range", "2", "-2", False),
        ("AssertionError: off by {}", "0.500001", "0.500002", True),
        ('RuntimeError: INTERNAL ASSERT FAILED at "/pytorch/aten/a.cpp":{}, please report', "12", "14", True),
        ("RuntimeError: bad node in a.py, line {}", "12", "14", True),
        ("RuntimeError: not in torch {}", "2.6.0a0+git1234567", "2.7.0.dev20260102", True),
        ("RuntimeError: process {} on cuda:{} (pid {}) left after {} seconds", "1", "2", True),
        ("RuntimeError: {} at 0x{}", "140234567890123", "140234567890999", True),
    ],
)
def test_steady_numbers_count_unless_they_move_with_hosts_and_commits(template, one, other, is_same):
    old, new = (failed(template.replace("{}", value)) for value in (one, other))
    steady = replace(new, varying=())
    assert same_failure(replace(old, varying=()), steady) == same_failure(old, steady) == is_same
    assert can_search_between(old, steady) != is_same
    assert same_failure(old, new), "Neither record knows whether its numbers are steady."


def test_a_number_that_varied_on_either_night_is_ignored_and_the_others_are_not():
    def night(value, seed, varying):
        return replace(failed(f"AssertionError: {value} != 1 with seed {seed}"), varying=varying)

    assert same_failure(night(2, 11, ()), night(2, 12, (2,)))
    assert not same_failure(night(2, 11, (2,)), night(7, 12, (2,)))


def test_another_error_is_new_once_and_is_announced(machine, sample, webhook):
    def night(sha, message):
        write_run(machine.home / "runs", {"a": ("failed", message)}, sha=sha)
        webhook.posts.clear()
        machine.run("report", "--notify-webhook", "--webhook-format=slack", "--notify-on=new-failures")
        return machine.inspect("triage")["totals"]["new"], len(webhook.posts)

    write_run(machine.home / "runs", {"a": ("failed", "AssertionError: 2 != 1")}, sha=sample.nights[0])
    assert night(sample.nights[-2], "RuntimeError: at 0x7f00") == (1, 1)
    assert night(sample.nights[-1], "RuntimeError: at 0x7fff") == (0, 0)


@pytest.mark.slow
def test_bisect_finds_the_commit_that_turned_an_old_failure_into_a_crash(new_machine, upstream):
    machine = new_machine(upstream.path)
    machine.configure(engine="host", categories={"cpu": {"critical": ["test_x"]}})
    machine.test(upstream.commit({"test/test_x.py": case_file("def test_it(self): pass")}), "--build")
    machine.test(upstream.commit({"test/test_x.py": ("pass", "self.fail()")}), "--build", code=1)
    upstream.commit()
    culprit = upstream.commit({"test/test_x.py": ("self.fail()", "os.kill(os.getpid(), signal.SIGSEGV)")})
    record = machine.test(upstream.commit(), "--build", code=1)
    assert [test["id"] for test in machine.inspect("triage")["new"]] == [TEST]
    (result,) = machine.inspect("bisect", record["id"])["results"]
    assert (result["verdict"], result["commits"]) == ("changed-failure", [culprit])
