"""What a bisection shows while it runs, and what it gives to paste."""

import re
import shlex
from pathlib import Path

import pytest

from knobs import before_build, knob, native, other_native, other_python, python
from lab import TORCHREPRO
from screen import left_on_the_screen, on_a_terminal, sent_to_a_terminal
from torchrepro.answers.findings import Finding
from torchrepro.bisect.view import bar
from torchrepro.report.bisect_markdown import findings_blocks, portable


@pytest.mark.parametrize(
    ("commits", "left", "trying", "shown"),
    [
        (6, range(1, 7), None, "[######]"),
        (6, range(3, 6), 4, "[..#?#.]"),
        (6, range(1, 7), 0, "[?#####]"),
        (5000, range(5000, 5001), None, "[" + "." * 29 + "#]"),
    ],
)
def test_the_bar_shows_what_is_left_and_what_is_tried(commits, left, trying, shown):
    assert bar(commits, left, trying) == shown


def test_the_markdown_has_no_folder_of_this_host_and_a_note_stays_text():
    finding = Finding(
        test="check.py",
        verdict="inconclusive",
        bad="0" * 40,
        scope="command",
        message='File "/home/me/work/check.py", and /pytorch/home/me/x.py',
        notes=["It fails in another way: ask @someone about #12 at <b>https://example.com</b>"],
        reproduce="torchrepro test --upstream /srv/pytorch --config-dir /srv/config --sha 1234 -i test_nn",
    )
    blocks = findings_blocks([finding], 0, 2, [Path("/home/me"), Path("/")])
    assert '```text\nFile ".../work/check.py", and /pytorch/home/me/x.py\n```' in blocks
    assert "It fails in another way: ask ` @someone ` about ` #12 ` at ` <b>https://example.com</b> `" in blocks
    assert blocks[-2:] == ["```text\ntorchrepro test --sha 1234 -i test_nn\n```", "This took 2 test runs."]
    assert portable("torchrepro test --image localhost/mine:1 -i test_nn") == ""
    remote = "torchrepro test --image quay.io/a/b:1 --registry quay.io/a/b"
    assert portable(remote) == portable(f"{remote} --on gpubox --send-secret HF_TOKEN") == remote


def test_a_terminal_gets_the_search_live_and_the_answer_rendered(host):
    machine = host.machine
    commits = host.history(other_native(), other_python(), python("a"), other_python(), other_native())
    arguments = host.arguments(commits, knob("a"), "--no-confirm", "--env=PYTORCH_MODE=a b", "--env=MY_TOKEN=hunter2")
    shown = on_a_terminal(machine, [*TORCHREPRO, "bisect", *machine.options, *arguments], columns=200)
    assert f"Trying {commits[-1][:12]}, its own image" in shown
    assert f"[..#..] 1 left, {commits[3][:12]}: the commit just tried is" in shown
    assert f"Suspect for {knob('a')}" in shown
    assert [mark for mark in ("warning", "###", "```", "|---") if mark in shown.partition("Suspect for")[2]] == []

    assert "--engine host" in shown.partition("Or in its image")[2]
    assert shown.count("scripts/nox") == 1

    run = max(machine.home.glob("runs/*/bisect.md")).parent
    markdown = (run / "bisect.md").read_text()
    assert "\nPYTORCH_MODE='a b' python test/test_knobs.py T.test_a\n" in markdown
    assert f"torch: 2.14.0a0+git{commits[-1][:7]}" in markdown
    unwanted = (str(machine.path.parent), "--build", "compile", "hunter2")
    assert [word for word in unwanted if word in markdown] == []
    assert commits[3][:12] in (run / "bisect.html").read_text()


def test_a_compile_has_its_bar_below_the_search(host, tmp_path):
    seen = tmp_path / "seen"  # The compile goes on until the test has seen the bar.
    ninja = before_build(f"echo '[3/4] Building'; for _ in $(seq 600); do [ -e {seen} ] || sleep 0.1; done")
    commits = host.history(ninja, native("a"), other_native())[1:]
    seen.touch()
    host.build(commits[0]), host.build(commits[-1])
    seen.unlink()
    sent = sent_to_a_terminal(
        host.machine,
        [*TORCHREPRO, "bisect", *host.machine.options, *host.arguments(commits, knob("a"))],
        watch=lambda shown: re.search(r"Trying .*\n  compile \[#+\.+\] 3/4", shown) and seen.touch(),
    )
    assert seen.exists()
    assert [line for line in left_on_the_screen(sent) if "3/4" in line or "Trying" in line] == []


def test_the_line_to_see_it_again_takes_no_compile_and_fails(scripted):
    commits = scripted.history(python("a"), other_python())
    (result,) = scripted.bisect(commits, knob("a")).json["results"]
    words = shlex.split(result["reproduce"].partition(" -- ")[2])
    again = scripted.machine.call(*TORCHREPRO, "test", "--category=cpu", *words, "--json", code=1).json
    assert ([failure["id"] for failure in again["failures"]], "--build" in words) == ([knob("a")], False)
