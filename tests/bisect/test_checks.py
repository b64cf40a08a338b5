"""A check of the user's own, and tests named as people paste them."""

import pytest

from knobs import FILE, answers, knob, other_python, python

SCRIPT = """import os, random, torch.knobs, helper
print("took", random.random(), "with", os.environ["API_TOKEN"])
assert open("data/limit.txt").read() == os.environ["LIMIT"]
os.remove("data/limit.txt")
helper.check(torch.knobs.python("a"))
"""
HELPER = """def check(value):
    if value == 2:
        raise TypeError("something else")
    if value:
        raise ValueError(f"off by {id(object())}")
"""


def test_a_script_is_bad_only_where_it_fails_as_on_the_bad_end(host, tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in {"repro.py": SCRIPT, "helper.py": HELPER, "data/limit.txt": "1 2"}.items():
        (tmp_path / name).write_text(text)
    commits = host.history(python("a", "return 2"), python("a"))
    script = ("--script", tmp_path / "repro.py", "--file", tmp_path / "helper.py", "--file", tmp_path / "data")

    def journals():
        return {path.name for path in host.machine.home.glob("bisect/tests-*")}

    def bisect(secret="hunter2-x", *more):
        before = journals()
        done = host.bisect(commits, *script, "--env=LIMIT=1 2", f"--env=API_TOKEN={secret}", *more)
        return done, bool(journals() - before)

    done, _ = bisect()
    (result,) = done.json["results"]
    assert (result["test"], answers(done, commits)) == ("repro.py", [("range", [1, 2])])
    assert "with ***\n" in result["message"]
    assert 'File "/tmp/check/helper.py"' in result["message"]
    assert result["message"].rpartition("\n")[2].startswith("ValueError: off by")
    kept = [path for folder in ("runs", "bisect") for path in (host.machine.home / folder).rglob("*") if path.is_file()]
    assert not [path for path in kept if b"hunter2" in path.read_bytes()]
    assert "hunter2" not in done.output
    assert (tmp_path / "data/limit.txt").exists()

    assert not bisect()[1]
    assert bisect("another")[1]
    (tmp_path / "check").mkdir()  # As an earlier run leaves it.
    assert answers(bisect("another", f"--env=TMPDIR={tmp_path}")[0], commits) == [("range", [1, 2])]
    (tmp_path / "helper.py").write_text(HELPER + "# Edited\n")
    assert bisect()[1]


def test_a_fixed_break_that_failed_in_the_same_words_is_not_blamed(host, tmp_path):
    script = tmp_path / "two.py"
    script.write_text(
        "from torch.knobs import python\ndef close(x): assert not x, 'Not close'\n"
        "close(python('a'))\nclose(python('b'))\n"
    )
    commits = host.history(python("a"), python("b"), python("a", None))
    for check in (("--script", script), (FILE,)):
        assert answers(host.bisect(commits, *check), commits) == [("range", [1, 2, 3])]


def test_a_pasted_title_or_line_is_found_in_the_source_and_keeps_its_variables(scripted):
    commits = scripted.history(python("a", "return int(os.environ.get('STRICT', 0))"))
    done = scripted.bisect(
        commits, "--test", "STRICT=1 python test/test_knobs.py -v -k T.test_a", "DISABLED test_a (__main__.T)"
    )
    assert ([result["test"] for result in done.json["results"]], answers(done, commits)) == (
        [knob("a")],
        [("culprit", [1])],
    )
    red = scripted.machine.test(commits[1], "--engine=host", "-i", "test_knobs", "--env", "STRICT=1", code=1)
    (result,) = scripted.machine.inspect("bisect", red["id"], "--good", commits[0])["results"]
    assert "STRICT=1 python" in result["command"]
    assert "--env STRICT=1" in result["reproduce"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--script nowhere.py", "Cannot read"),
        ("--script . ", "is a folder"),
        ("--script x.py --command true", "both say what to run"),
        ("--file x --test test_nn", "Add --script"),
        ("last --script x.py", "Leave out the run"),
        ("--command true --env PATH=/x", "PATH cannot be set"),
        ("--command true --env HOME", "expected NAME=VALUE"),
        ("--command A=1", "expected a program"),
        ("--command a|b", "a shell's syntax"),
        ("--test T.test_nothing", "names no test at"),
        ("--test TestCommon", "matches several tests"),
    ],
)
def test_a_wrong_check_is_refused_and_leaves_no_record(scripted, words, complaint):
    commits, before = scripted.history(other_python()), len(scripted.machine.records())
    assert complaint in scripted.bisect(commits, *words.split(), code=2).stderr
    assert len(scripted.machine.records()) == before
