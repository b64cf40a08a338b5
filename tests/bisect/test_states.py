"""Tests whose state or name changed in another way than from a pass to a failure."""

from knobs import FILE, answers, knob, knob_file, other_python, python

SKIP = "raise unittest.SkipTest('not today')"


def test_each_change_of_state_has_its_own_verdict(scripted):
    commits = scripted.history(
        python("c", "raise KeyError('older')") | python("d", "raise KeyError('older')"),
        python("a") | python("d", "return 0"),  # It breaks before it is disabled.
        python("a", SKIP) | python("b", SKIP) | python("c"),
        {FILE: ("def test_b(", "def unused(")},
        python("d"),
    )[1:]
    done = scripted.bisect(commits, *map(knob, "abcd"))
    assert answers(done, commits) == [("skipped", [2]), ("removed", [3]), ("changed-failure", [2]), ("culprit", [4])]
    skipped, _, changed, _ = done.json["results"]
    assert [(seen["failed"], seen["other"]) for seen in skipped["evidence"][-1:]] == [(0, "skipped")]
    assert {seen["passed"] for seen in changed["evidence"]} == {0}

    both = scripted.bisect(commits[2:], knob("a"), knob("b"), code=4)
    assert both.json["results"][0]["notes"][-1] == "The test is skipped on the good end too."
    assert answers(both, commits) == [("inconclusive", []), ("removed", [3])]


def test_a_test_that_was_renamed_and_moved_after_the_break_is_not_new(scripted):
    body = knob_file('def test_it(self): self.assertEqual(python("a"), 0)')
    moved = {"test/test_old.py": None, "test/distributed/test_moved.py": body.replace("class T", "class Renamed")}
    renamed = {"test/test_old.py": ("class T", "class Renamed")}
    commits = scripted.history({"test/test_old.py": body}, other_python(), python("a"), renamed, moved)[1:]
    done = scripted.bisect(commits, "test/distributed/test_moved.py::Renamed::test_it", "--category=cpu")
    assert answers(done, commits) == [("culprit", [2])]
    assert f"Before {commits[3][:12]} the test was test/test_old.py::T::test_it." in done.json["results"][0]["notes"]

    commits.append(scripted.upstream.commit(python("a", None)))
    new_name = "test/distributed/test_moved.py::Renamed::test_it"
    fixed = scripted.bisect([commits[-1], commits[2]], new_name, "--category=cpu", "--find-fix")
    assert answers(fixed, commits) == [("fix", [5])]
    assert f"Since {commits[4][:12]} the test is {new_name}." in fixed.json["results"][0]["notes"]
    assert fixed.json["results"][0]["command"] == "python test/test_old.py T.test_it"


def test_tries_share_an_import_only_if_the_import_does_not_decide_them(host, tmp_path):
    """One test takes turns by its tries, and the other by its imports, on every commit."""
    turns = "def turn(name):\n    with open(f'{FOLDER}/{name}', 'a') as file:\n        file.write('x')\n"
    turns += "        return file.tell() % 2\n"
    body = "at_import = turn('imports')\ndef test_import(self): self.assertFalse(self.at_import)\n"
    body += "def test_try(self): self.assertFalse(turn('tries'))"
    text = knob_file(body).replace("class T", f"FOLDER = '{tmp_path}'\n{turns}\nclass T")
    commits = host.history({"test/test_turns.py": text}, other_python(), other_python())[1:]

    by_try = host.bisect(commits, "test/test_turns.py::T::test_try")
    imports = len((tmp_path / "imports").read_text())
    assert answers(by_try, commits) == [("flaky", [])]
    # A proof's runs never share one.
    assert imports * 2 < by_try.json["probes"] == len((tmp_path / "tries").read_text())

    by_import = host.bisect(commits, "test/test_turns.py::T::test_import")
    assert answers(by_import, commits) == [("flaky", [])]
    assert by_import.json["probes"] <= len((tmp_path / "imports").read_text()) - imports
