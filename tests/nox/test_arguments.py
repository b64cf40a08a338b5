"""Which sessions there are, and which arguments each gets. These are dry runs."""

import re

import pytest

from lab import NOX, ROOT, nox_sessions

SHA, OTHER_SHA = "ab" * 20, "cd" * 20
DRY = ("--dry-run", "--registry=none", "--sha", SHA)


def started(done):
    return re.findall(r"Running session (\S+)", done.stderr)


def notifying(*targets):
    lines = "".join(f"    session.notify({name!r}, {list(map(str, arguments))})\n" for name, arguments in targets)
    return f"@nox.session(python=False)\ndef mine(session):\n{lines}"


def test_the_list_opens_with_builds_and_tests_and_ends_with_cells():
    names = list(nox_sessions())
    opening = names[: names.index("demo")]
    assert {"build-cuda", "tests-cpu", "tests-sgpu", "nightly"} <= set(opening)
    assert not {"announce", "finish", "lint"} & set(opening)
    cells = [name for name in names if "windows" in name]
    assert names[-len(cells) :] == cells


@pytest.mark.parametrize(
    ("choice", "sessions"),
    [
        (["-t", "gpu"], ["tests-sgpu", "tests-mgpu"]),
        (["-k", "rocm or inductor"], ["build-rocm", "tests-inductor"]),
    ],
)
def test_tags_and_keywords_choose_sessions(machine, choice, sessions):
    assert started(machine.call(*NOX, *choice, "--", *DRY)) == sessions


@pytest.mark.parametrize(
    ("sessions", "options", "message"),
    [
        (["build-cuda", "tests-sgpu"], ["--timout", "5"], "Did you mean --timeout?"),
        (["build-cuda"], ["-k", "foo"], "'-k' is not an option"),
        (["tests-cpu"], ["--category", "sgpu"], "'--category' is not an option"),
        (["build-windows-py312-cu130"], ["--platform", "cpu"], "'--platform' is not an option"),
        (["build-cuda", "build-rocm"], [], "one platform"),
    ],
)
def test_a_wrong_option_stops_the_call_before_its_first_command(machine, sessions, options, message):
    done = machine.call(*NOX, "-s", *sessions, "--", *DRY, *options, code=2)
    assert (done.stderr.count(message), done.stdout) == (1, "")


def test_a_test_session_keeps_its_category_when_another_session_takes_one(machine):
    done = machine.call(*NOX, "-s", "determine-tests", "tests-cpu", "--", *DRY, "--category=inductor", "--json")
    assert [run["category"] for run in done.json["runs"]][-1] == "cpu"


def test_each_notified_session_gets_its_own_arguments(machine, nox_with):
    nox = nox_with(notifying(("tests-cpu", [*DRY, "-k", "first"]), ("tests-inductor", [*DRY, "--json"])))
    cpu, inductor = machine.call(*nox, "-s", "mine").json["runs"]
    assert ("first" in cpu["steps"][0]["argv"], "first" in inductor["steps"][0]["argv"]) == (True, False)


def test_a_notified_session_follows_the_commit_and_platform_unless_it_names_its_own(machine, nox_with):
    bare = ["--dry-run", "--registry=none", "--json"]
    own = [*bare, "--platform=cpu", "--sha", OTHER_SHA]
    nox = nox_with(notifying(("build-rocm", DRY), ("tests-cpu", bare), ("tests-inductor", own)))
    runs = machine.call(*nox, "-s", "mine").json["runs"]
    assert [(run["platform"], run["sha"]) for run in runs] == [("rocm", SHA), ("rocm", SHA), ("cpu", OTHER_SHA)]


def test_a_wrong_option_is_reported_for_the_session_that_has_it(machine, nox_with):
    nox = nox_with(notifying(("tests-cpu", DRY), ("build", [*DRY, "-k", "foo"])))
    done = machine.call(*nox, "-s", "mine", code=2)
    assert "'-k' is not an option of `nox -s build --`" in done.stderr
    assert done.stdout == ""


def test_a_session_can_notify_a_cell(machine, nox_with):
    nox = nox_with(notifying(("build-windows-py312-cu130", [*DRY, "--json"])))
    assert machine.call(*nox, "-s", "mine", "--", "word").json["platform"] == "windows-py312-cu130"


def test_a_users_session_runs_several_commands_that_take_the_calls_options(machine, nox_with):
    nox = nox_with("""
        @nox.session(python=False)
        def mine(session):
            run(session, "build", "--platform", "rocm")
            for category in ("cpu", "sgpu"):
                run(session, "test", "--category", category, *session.posargs)
    """)
    runs = machine.call(*nox, "-s", "mine", "--", *DRY, "-k", "foo", "--json").json["runs"]
    assert [(run["platform"], run["category"]) for run in runs] == [("rocm", c) for c in ("build", "cpu", "sgpu")]
    assert "foo" in runs[1]["steps"][0]["argv"]


def test_a_users_declared_session_is_checked_ahead_and_its_body_runs_afterwards(machine, nox_with):
    nox = nox_with("""
        @command("test", "--category", "cpu", "-i", "test_nn", tags=["own"])
        def mine():
            print("afterwards")
    """)
    done = machine.call(*nox, "-s", "build", "mine", "--", *DRY, "--tier=full", code=2)
    assert ("Leave out one" in done.stderr, done.stdout) == (True, "")
    shown = machine.call(*nox, "-t", "own", "--", *DRY).stdout
    assert shown.index("-i test_nn") < shown.index("afterwards")


def test_a_session_that_replaces_a_declared_one_is_not_taken_for_it(machine, nox_with):
    nox = nox_with("@nox.session(name='tests-cpu', python=False)\ndef mine(session): run(session, 'sanity')")
    done = machine.call(*nox, "-s", "build", "tests-cpu", "--", *DRY, "-k", "foo")
    assert "None of the commands that ran has the option --keyword." in done.stderr


@pytest.mark.parametrize("option", ["--timout=5", "--dry-run"])
def test_a_typo_or_a_dry_run_is_not_left_for_a_later_command(machine, nox_with, option):
    nox = nox_with("@nox.session(python=False)\ndef mine(session): run(session, 'sample', 'written')")
    assert "is not an option" in machine.call(*nox, "-s", "mine", "--", option, code=2).stderr
    assert not (machine.path / "written").exists()


def test_a_parametrized_session_runs_on_each_platform(machine, nox_with):
    nox = nox_with("""
        @nox.session(python=False)
        @nox.parametrize("platform", ["cpu", "rocm"])
        def mine(session, platform):
            run(session, "build", "--platform", platform)
    """)
    runs = machine.call(*nox, "-s", "mine", "--", *DRY, "--json").json["runs"]
    assert [run["platform"] for run in runs] == ["cpu", "rocm"]


def test_a_misspelt_command_in_a_users_session_exits_2(machine, nox_with):
    nox = nox_with("@nox.session(python=False)\ndef mine(session): run(session, 'tset')")
    assert "Did you mean 'test'?" in machine.call(*nox, "-s", "mine", code=2).stderr


def test_the_documented_session_runs(machine, nox_with):
    page = (ROOT / "docs/extending.md").read_text()
    (source,) = re.findall(r"```python\n(@nox.session.*?)```", page, re.DOTALL)
    runs = machine.call(*nox_with(source), "-s", "quick", "--", *DRY, "--json").json["runs"]
    assert [run["category"] for run in runs] == ["build", "cpu", "inductor"]


def test_the_documented_declaration_runs(machine, nox_with):
    (source,) = re.findall(r"```python\n(@command.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    record = machine.call(*nox_with(source), "-s", "tests-quick", "--", *DRY, "--json").json
    assert (record["category"], record["tier"]) == ("cpu", "sanity")


def test_every_session_but_the_cells_is_documented():
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert [name for name, tags in nox_sessions().items() if "cell" not in tags and f"`{name}`" not in page] == []


def test_a_notified_session_that_follows_a_pull_requests_commit_is_untrusted_too(machine, nox_with):
    nox = nox_with(notifying(("build", [*DRY, "--untrusted"]), ("sanity", ["--dry-run", "--json"])))
    assert [run["untrusted"] for run in machine.call(*nox, "-s", "mine").json["runs"]] == [True, True]


def test_a_job_that_a_helper_skips_was_never_due(machine, nox_with):
    nox = nox_with("""
        def need_a_licence(session):
            session.skip("there is none")

        @nox.session(python=False)
        def mine(session):
            need_a_licence(session)
            run(session, "test", "--category", "sgpu")
    """)
    options = ("--sha", SHA, "--image=unused", "--registry=none", "--allow-skip", "--json")
    assert machine.call(*nox, "-s", "tests-mgpu", "mine", "--", *options).json["due"] == [{"category": "mgpu"}]


def test_a_host_without_uv_is_not_told_about_it(machine):
    machine.env["UV"] = "no-such-uv"
    assert "uv binary" not in machine.call(*NOX, "-s", "build", "--", "--help").stderr
