"""What a user sees: each thing once, within the screen's width, and a bar for a compile."""

import io
import re
import sys

import pytest

from lab import ROOT, TORCHREPRO
from records import write_run
from screen import left_on_the_screen, on_a_terminal, sent_to_a_terminal
from torchrepro.cli.terminal import Terminal
from torchrepro.model.plan import Needs
from torchrepro.model.progress import NinjaProgress, job_title
from torchrepro.model.record import StepRecord
from torchrepro.options.workspace import OutputOptions
from torchrepro.util.text import printable


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_a_platform_and_a_category_of_one_name_are_named_once():
    assert job_title("cpu", "cpu", "a" * 40) == "cpu at aaaaaaaaaaaa"
    assert job_title("cuda", "cpu", "a" * 40) == "cpu on cuda at aaaaaaaaaaaa"


@pytest.mark.parametrize(
    ("lines", "left"),
    [
        ({0: "[1/101] a"}, None),
        ({0: "[1/101] a", 10: "  [11/101] b"}, 90),
        ({0: "[1/101] a", 10: "[11/21] ninja has found less to do"}, 10),
        ({0: "[50/101] a", 10: "[1/31] another ninja", 20: "[11/31] b"}, 20),
        ({0: "[1/1] cmake", 500: "[1/31] a", 510: "[11/31] b"}, 20),
        ({0: "[1/3000] cached", 5: "[2000/3000] cached", 1000: "[2100/3000] a", 2000: "[2200/3000] b"}, 8000),
        ({0: "[1/101] a", 10: "[101/101] b"}, None),
        ({0: "[1/101] a", 5: "[7/3] not ninja's", 6: "x [90/101] nor this", 10: "[11/101] b"}, 90),
    ],
)
def test_the_time_left_follows_the_recent_pace(lines, left):
    ninja = NinjaProgress()
    for now, line in lines.items():
        ninja.read(line, now)
    assert ninja.seconds_left(max(lines)) == left


@pytest.mark.parametrize("quiet", [True, False])
@pytest.mark.parametrize("stream", [Screen, io.StringIO])
def test_a_compile_has_a_bar_on_a_screen_and_ninjas_lines_in_a_file(monkeypatch, quiet, stream):
    out, clock = stream(), [0]
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", out)
    monkeypatch.setattr("torchrepro.cli.terminal.time.monotonic", lambda: clock[0])
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    step = StepRecord(name="compile", kind="compile", image="i", argv=("make",), needs=Needs(timeout=9), command="make")
    with Terminal(OutputOptions(quiet=quiet)).step(step, 1, 1) as output:
        for chunk in (b"[1/4001] Building a\r[10", b"01/40", b"01] Building b\nwarning: [red]un", b"used\x1b[2J"):
            clock[0] = 1200 if b"Building b" in chunk else clock[0]
            if output:
                output(chunk)
    kept = left_on_the_screen(out.getvalue())
    if stream is Screen:
        assert "compile [#######.......................] 1,001/4,001, about 1 h left" in printable(out.getvalue())
        assert kept == ([] if quiet else ["compile", "$ make", "| warning: [red]unused"])
    else:
        assert ("[1001/4001] Building b" in out.getvalue(), "left" in out.getvalue()) == (not quiet, False)


def test_a_screen_and_a_file_get_the_counts_once_beside_the_verdict(machine):
    write_run(machine.home / "runs", {"a": "failed", "b": "passed"})
    report = [*TORCHREPRO, "report", "-q", "--upstream", machine.upstream]
    verdict, _, heading, *paths = on_a_terminal(machine, report).splitlines()
    assert re.fullmatch(r"FAILURE cpu on sample at \w{12}: 1 passed, 1 failed", verdict)
    assert (heading, len(paths)) == ("Report:", 3)
    assert machine.call(*report).stdout.splitlines()[0] == verdict


@pytest.mark.parametrize(("columns", "has_all"), [(80, False), (160, True)])
def test_the_list_of_runs_drops_columns_before_it_folds(machine, columns, has_all):
    record = write_run(machine.home / "runs", {"a": "failed", "b": "passed"}).record
    heading, _, row = on_a_terminal(machine, [*TORCHREPRO, "runs"], columns=columns).splitlines()
    assert (record.id in row, record.sha[:12] in row, "Started" in heading) == (True, True, has_all)


def shape(lines):
    """Remove a run's counts, which depend on the flaky test's luck."""
    return [re.sub(r"^(SUCCESS|FAILURE)(.*): .*", r"\1\2", line) for line in lines]


@pytest.mark.slow
def test_the_demo_needs_no_podman_and_prints_what_the_readme_shows(new_machine):
    machine = new_machine()
    machine.program("podman", "echo 'cannot clone' >&2; exit 125")
    lines = left_on_the_screen(sent_to_a_terminal(machine, [*TORCHREPRO, "demo"]))
    assert "uses the host engine" in lines[0]
    (shown,) = re.findall(r"```text\n(The demo uses .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    printed = iter(shape(lines[1:]))
    assert [line for line in shape(shown.splitlines()[1:]) if line != "..." and line not in printed] == []
    assert [line[0] for line in lines if re.match(r"\d\. ", line)] == ["1", "2", "3", "4"]
    verdicts = [line.partition(":")[0] for line in lines if re.match(r"\w+: test/", line)]
    assert verdicts == ["culprit", "culprit", "flaky"]
    assert {"New failures: 2", "  aa69abb506ea [ATen] Save a pass over the input in softmax (#1223)"} <= set(lines)
    assert len(lines) <= 70
    assert [line for line in lines if len(line) > 80 and "scripts/invoke" not in line] == []
    again = machine.call("sh", "-c", lines[-1], code=1)
    assert again.stdout.count("reproduced: ") == 2
