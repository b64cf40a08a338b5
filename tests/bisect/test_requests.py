"""The ways to ask for a bisection, and to limit one."""

import pytest

from knobs import answers, before_build, knob, native, other_native, other_python, python


def test_budgets_end_with_the_range_and_stored_images_take_no_compile(scripted, monkeypatch):
    commits = scripted.history(other_native(), other_native(), native("a"), other_native())
    monkeypatch.setattr(scripted.machine.store, "compile_seconds", 3600)
    estimate = scripted.bisect(commits, knob("a"), "--dry-run").json["estimates"][0]
    assert (estimate["commits"], estimate["native_commits"], estimate["compiles"]["native"]) == (4, 4, 2)
    assert commits[-1] not in [record["sha"] for record in scripted.machine.records()]

    # The bad end's build uses up the time, so the good end, which has no image either, is left alone.
    late = scripted.bisect(commits[1:], knob("a"), "--max-time=30m", code=4)
    assert (late.json["results"][0]["verdict"], late.json["out_of_budget"]) == ("inconclusive", True)
    assert commits[1] not in [record["sha"] for record in scripted.machine.records()]

    none = scripted.bisect(commits, knob("a"), "--max-compiles=0")
    assert (answers(none, commits), none.json["compiles"]) == ([("range", [1, 2, 3, 4])], 0)
    one = scripted.bisect(commits, knob("a"), "--max-compiles=1")
    assert (answers(one, commits), one.json["compiles"]) == ([("range", [3, 4])], 1)
    assert "The budget ran out" in one.json["markdown"]

    timed = scripted.bisect(commits, knob("a"), "--max-time=30m")
    assert (answers(timed, commits), timed.json["out_of_budget"]) == ([("range", [3, 4])], True)

    images = [scripted.build(sha)["id"] for sha in commits[2:4]]
    stored = scripted.bisect(commits, knob("a"), "--fresh")
    assert (answers(stored, commits), stored.json["compiles"]) == ([("culprit", [3])], 0)

    given = scripted.bisect(commits[2:4], knob("a"), "--good-image", images[0], "--bad-image", images[1])
    assert answers(given, commits) == [("culprit", [3])]
    assert given.json["markdown"].count("and is unverified") == 2
    wrong = scripted.bisect(commits[:2], knob("a"), "--bad-image", images[1], code=2)
    assert f"holds commit {commits[3][:12]}" in wrong.stderr


def test_a_command_is_the_check_and_125_is_untestable(scripted):
    commits = scripted.history(
        python("a", "return 125"), python("a", "return 0"), python("a", "return 125"), python("a")
    )
    command = "--command=python -c 'import sys, torch.knobs; sys.exit(torch.knobs.python(\"a\"))'"
    assert answers(scripted.bisect(commits, command), commits) == [("range", [3, 4])]
    assert answers(scripted.bisect(commits[3:], command, code=4), commits) == [("inconclusive", [])]


def test_a_run_gives_the_tests_and_the_ends(host):
    machine = host.machine
    body = "return not hasattr(os, 'warm') and not setattr(os, 'warm', True)"  # Its rerun passes.
    commits = host.history(python("a"), python("b", body), other_python())
    host.build(commits[0])
    machine.test(commits[0], "--engine=host", "-i", "test_knobs")
    red = machine.test(commits[-1], "--engine=host", "--build", "-i", "test_knobs", code=1)
    assert answers(machine.run("bisect", red["id"], "--json"), commits) == [("culprit", [1])]
    done = machine.run("bisect", red["id"], "--flaky", "--json")
    assert answers(done, commits) == [("culprit", [1]), ("culprit", [2])]
    assert done.json["results"][0]["good"] == commits[0]


def test_with_no_good_end_it_looks_back_over_the_nightlies(scripted):
    commits = scripted.history(other_python(), python("a"), other_python())
    scripted.upstream.git("branch", "--force", "nightly", scripted.base)
    for day, sha in ((1, commits[0]), (2, commits[2])):
        message = f"2026-01-0{day} nightly release ({sha})"
        night = scripted.upstream.git("commit-tree", "-p", "nightly", "-m", message, f"{sha}^{{tree}}")
        scripted.upstream.git("branch", "--force", "nightly", night)
    done = scripted.machine.run("bisect", "--engine=host", "--bad", commits[-1], "--test", knob("a"), "--json")
    assert answers(done, commits) == [("culprit", [2])]
    assert done.json["results"][0]["good"] == commits[0]


def test_a_compiler_or_test_that_is_killed_gives_no_verdict(host, tmp_path):
    fault = tmp_path / "fault"
    dies = before_build(f"[ ! -e {fault} ] || kill -KILL $$")
    commits = host.history(
        dies | native("a"),
        python("b", f"return os.kill(os.getpid(), 9) if os.path.exists('{fault}') else 1"),
        other_native(),
    )
    host.build(commits[-1])
    fault.touch()
    for name in "ab":
        done = host.bisect(commits, knob(name), "--memory=8g", code=3)  # This engine applies no limit.
        assert (done.json["results"], "SIGKILL" in done.json["reason"]) == ([], True)
    fault.unlink()
    assert answers(host.bisect(commits, knob("a"), knob("b")), commits) == [("culprit", [1]), ("culprit", [2])]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--good NEW --bad OLD --test TEST", "The good commit must be the older one"),
        ("--good OLD --bad NEW --find-fix --test TEST", "With --find-fix the bad commit must be the older one"),
        ("--good NEW --find-fix --test TEST", "--find-fix needs the older commit"),
        ("--good STRANGER --bad NEW --test TEST", "No path of up to 5,000 commits"),
        ("--good NEW --bad NEW --test TEST", "the same commit"),
        ("--good nonsense --bad NEW --test TEST", "is not a commit, tag or branch"),
        ("--good OLD --bad NEW", "nothing to bisect"),
        ("--bad NEW --good-image x --test TEST", "--good-image needs --good"),
        ("--good OLD --bad-image x --test TEST", "--bad-image needs --bad"),
        ("--good OLD --bad NEW --command 'x", "--command"),
    ],
)
def test_a_wrong_request_is_refused_and_leaves_no_record(scripted, words, complaint):
    names = {"NEW": scripted.history({})[1], "OLD": scripted.base, "TEST": knob("a")}
    names["STRANGER"] = scripted.upstream.git("commit-tree", "-m", "Another root", "HEAD^{tree}")
    before = len(scripted.machine.records())
    done = scripted.machine.run("bisect", "--engine=host", *(names.get(word, word) for word in words.split()), code=2)
    assert complaint in done.stderr
    assert len(scripted.machine.records()) == before
