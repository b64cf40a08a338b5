"""A project of the user's own: testing it, and telling whose change broke it."""

import os
from unittest import mock

import pytest

from knobs import other_native, other_python, python
from lab import Upstream, failed_ids, serve_folder
from projects import FILE, case, extension, new_project, offline, own
from published_index import tree_of
from small_wheels import wheel


def bisect(box, commits, project, good, *more, code=0):
    done = box.bisect(commits, "--project", project.path, "--project-good", good, "--category=cpu", *more, code=code)
    done.found = {result["test"]: result for result in done.json["results"]}
    return done


def named(result):
    return result and (result["verdict"], result["repository"], result["commits"])


def run_tests(box, project, sha, *more, code=0):
    words = ("--engine=host", "--category=cpu", "--sha", sha, "--project", project.path, "--json", *more)
    return box.machine.run("test", *words, code=code)


def test_yours_pytorchs_and_only_together_are_told_apart(box, project):
    commits = box.history(python("both"), other_python(), python("a"), other_python())
    ours = [project.commit(files) for files in (own("x"), own("both"), own("y"))]
    for name, text in own("ours").items():  # This one is not committed.
        (project.path / name).write_text(text)
    before = tree_of(project.path)
    done = bisect(box, commits, project, project.first)
    yours, theirs, together = (done.found[case(name)] for name in ("ours", "theirs", "together"))
    assert named(yours)[:2] == ("culprit", "project") and yours["details"][0]["subject"] == "Uncommitted edits"
    assert named(theirs) == ("culprit", "pytorch", [commits[3]])
    assert named(together) == ("culprit", "project", [ours[1]])
    assert named(together["together_with"]) == ("culprit", "pytorch", [commits[1]])
    assert yours["together_with"] is theirs["together_with"] is None
    for said in ("ours: It is yours", "theirs: It is PyTorch's", "together: It fails only together"):
        assert said in " ".join(done.stderr.split())
    assert "#### Together with PyTorch: culprit" in done.json["markdown"]
    assert done.json["compiles"] == 0 and tree_of(project.path) == before


def test_a_night_is_investigated_and_its_report_names_the_repository(box, project):
    commits, machine = box.history(other_native(), other_python()), box.machine
    assert run_tests(box, project, commits[0], "--build").json["counts"]["passed"] == 3
    fixed = project.commit(own("ours")), project.commit(own("ours", 0))  # A break that did not last.
    project.git("switch", "--quiet", "--create", "feature")
    on_branch, _ = project.commit(extension("ours")), project.commit(own("x"))
    project.git("switch", "--quiet", "main")
    project.git("merge", "--quiet", "--no-ff", "--no-edit", "feature")
    culprit = bad = project.git("rev-parse", "HEAD")
    red = run_tests(box, project, commits[-1], "--build", code=1).json
    assert red["image"]["layer"] == {"suite": f"{project.path}@{bad}"} and f"{project.path}#{bad}" in red["reproduce"]
    assert [test["id"] for test in machine.inspect("triage", red["id"])["new"]] == [case("ours")]
    found = machine.inspect("investigate", red["id"])
    assert [named(result) for result in found["results"]] == [("culprit", "project", [culprit])], fixed
    assert found["compiles"] == 0 and f"### Culprit in your project: `{culprit[:12]}`" in found["markdown"]
    assert f"Inside the merged branch, the culprit is {on_branch[:12]}" in found["markdown"]
    machine.run("report", red["id"], "--output", "report", code=None)
    assert "Culprit in your project" in (machine.path / "report/report.html").read_text()
    assert not list((machine.path / "report").glob("upstream-*"))  # It is nothing to report to PyTorch.
    history = machine.inspect("history", "--project", project.path)
    assert [test["id"] for test in history["tests"] if test["failing_since"]] == [case("ours")]

    (project.path / "csrc/ours.cpp").unlink()  # A replay has the sources as they were, unless it is given others.
    assert machine.inspect("repro", red["id"], code=1)["results"][0]["verdict"] == "reproduced"
    mended = machine.run("repro", red["id"], "--project", project.path, "--json")
    assert any(line.startswith("the project's commit") for line in mended.json["differences"])
    assert "passes with your edits" in mended.output
    (project.path / "test").mkdir()
    assert "For a project, use --project" in machine.run("repro", red["id"], "--src", project.path, code=2).stderr


def test_a_project_shares_its_runs_with_its_clones_and_not_with_a_namesake(box, tmp_path):
    commits, machine = box.history(other_python(), other_python()), box.machine
    first, namesake = new_project(tmp_path / "a/lib"), new_project(tmp_path / "b/lib", own("ours"))
    green = run_tests(box, first, commits[0], "--build").json
    red = run_tests(box, namesake, commits[1], "--build", "--reuse", code=1).json
    assert machine.inspect("triage", red["id"])["against"] is None
    assert not any(test["failing_since"] for test in machine.inspect("history", "--project", first.path)["tests"])
    first.git("clone", "--quiet", ".", str(tmp_path / "c/lib"))
    again = run_tests(box, Upstream(tmp_path / "c/lib"), commits[2], "--build", "--reuse").json
    assert machine.inspect("triage", again["id"])["against"] == green["id"]


def test_a_dependency_is_held_still_so_that_no_commit_is_blamed_for_its_release(box, wheels, tmp_path):
    def release(version):
        wheel(tmp_path / "index", "tool", version)

    tests = "def test_old(): import tool; assert tool.VERSION == '1'\ndef test_there(): import other\n"
    project = new_project(tmp_path / "held", {"needs.txt": "tool\nother\n", FILE: tests})
    commits = box.history(other_python())
    box.machine.env["PIP_FIND_LINKS"] = f"{wheels} {tmp_path / 'index'}"
    release("1"), wheel(tmp_path / "index", "other", "1")
    run_tests(box, project, commits[0], "--build")
    release("2")
    dropped = project.commit({"needs.txt": "tool\n"})
    red = run_tests(box, project, commits[1], "--build", "--reuse", code=1).json
    of_release, of_drop = box.machine.inspect("bisect", red["id"])["results"]
    assert named(of_release) == ("environment", "pytorch", [])
    assert [(one["name"], one["before"], one["after"]) for one in of_release["culprit_packages"]] == [
        ("pip:tool", "1", "2")
    ]
    assert named(of_drop) == ("culprit", "project", [dropped]) and of_drop["together_with"] is None


def test_an_extension_is_compiled_again_only_for_its_sources_or_torchs_binaries(box, project):
    def compiles(sha, *more, code=0):
        return "Compiled the project's extension" in run_tests(box, project, sha, *more, code=code).stderr

    commits = box.history(other_python(), other_native())
    project.commit(extension("ours", 0))
    assert compiles(commits[0], "--build")
    (project.path / FILE).write_text(project.read(FILE) + "def test_new(): assert False\n")
    assert not compiles(commits[0], code=1)
    assert not compiles(commits[1], "--build", "--reuse", "-k", "ours")
    assert compiles(commits[2], "--build", "-k", "ours")
    generates = ("    import torch\n", "    import torch, runpy\n    runpy.run_path('mine/generator.py')\n")
    generator = """open("csrc/ours.cpp", "w").write('extern "C" int value() { return 0; }')"""
    project.commit({"backend.py": generates, "mine/generator.py": generator})
    assert compiles(commits[2], "-k", "ours")
    project.commit({"mine/generator.py": ("return 0", "return 1")})  # No path tells that the build reads this module.
    assert compiles(commits[2], "-k", "ours", code=1)


def test_a_project_that_does_not_build_is_red_and_is_bisected(box, project):
    commits = box.history(other_python())
    project.commit(extension("x", 0))
    culprit, _ = project.commit(extension("x", "undeclared")), project.commit(own("y"))
    (found,) = bisect(box, commits, project, project.first).json["results"]
    assert named(found) == ("culprit", "project", [culprit])
    assert "The project does not build: csrc/x.cpp:1:" in found["message"] and "undeclared" in found["message"]
    words = ("--engine=host", "--sha", commits[-1], "--project", project.path, "--command", "python -c pass")
    assert "does not build" in box.machine.run("run", *words, code=1).output


def test_a_conftest_that_does_not_import_is_bisected_and_hides_no_test(box, project):
    commits = box.history(other_python())
    broken = project.commit({"tests/conftest.py": "import torch.gone\n"})
    (found,) = bisect(box, commits, project, project.first).json["results"]
    assert named(found) == ("culprit", "project", [broken]) and "No module named 'torch.gone'" in found["message"]
    mended = project.commit({"tests/conftest.py": "", **own("ours")})
    (found,) = bisect(box, commits, project, broken).json["results"]
    assert named(found) == ("changed-failure", "project", [mended])  # It is no new test.


def test_histories_that_need_each_other_are_kept_in_step(box, tmp_path):
    def on(day, repository, files):
        with mock.patch.dict(os.environ, GIT_COMMITTER_DATE=f"2026-09-{day:02}T00:00:00Z"):
            return repository.commit(files)

    needs = "from torch.knobs import python\nassert python('api') == {}, 'another API'\n"
    project = new_project(tmp_path / "in-step", {"tests/conftest.py": needs.format(0)})
    commits = box.history()
    commits += [
        on(1, box.upstream, python("api")),
        on(4, box.upstream, python("a")),
        on(6, box.upstream, other_python()),
    ]
    on(2, project, {"tests/conftest.py": needs.format(1)}), on(3, project, own("x")), on(5, project, own("y"))
    done = bisect(box, commits, project, project.first, "--test", f"{FILE}::test_theirs")
    assert named(done.found[case("theirs")]) == ("culprit", "pytorch", [commits[2]])
    assert "kept in step" in done.found[case("theirs")]["notes"][0]


def test_versions_need_no_platform_and_a_run_on_one_is_bisected(user, wheels, tmp_path):
    user.machine.env |= offline(wheels)
    project = new_project(tmp_path / "mine")
    words = ("--project", project.path, "--engine=host", "--json")
    assert user.call("run", *words, "--torch=2.7.0").json["counts"]["passed"] == 3
    culprit, _ = project.commit(own("ours")), project.commit(own("x"))
    assert failed_ids(user.call("test", *words, "--torch=2.8.0", code=1).json) == [case("ours"), case("theirs")]
    yours, theirs = user.call("bisect", "--json").json["results"]
    assert named(yours) == ("culprit", "project", [culprit])
    assert named(theirs) == ("culprit", "pytorch", [user.index.commits[8, 2][1]]) and theirs["bad_release"] == "2.8.0"


def test_in_a_container_a_url_is_tested_replayed_and_opened(contained, wheels, tmp_path):
    for file in wheels.glob("*.whl"):
        (folder := tmp_path / "index" / file.name.partition("-")[0].replace("_", "-")).mkdir(parents=True)
        (folder / file.name).symlink_to(file)
    machine, project = contained.machine, new_project(tmp_path / "mine", extension("ours"))
    project.commit(extension("ours", 0))
    with serve_folder(tmp_path / "index") as index:
        machine.configure(pip_index=index)
        url = f"file://{project.path}#main~1"
        red = machine.test(contained.base, "--build", "--project", url, code=1)
    try:
        assert failed_ids(red) == [case("ours")] and red["suite"] == "project.mine"
        again = machine.inspect("test", "--category=cpu", "--replay", red["id"], code=1)
        assert failed_ids(again) == [case("ours")] and again["differences"] == []
        assert "/suite\n" in machine.run("shell", red["id"], input=b"pwd\n").stdout
    finally:
        machine.podman("rmi", "--force", "--no-prune", red["image"]["id"])


def test_edits_are_refused_for_push_before_any_build(machine, tmp_path):
    project = new_project(tmp_path / "mine")
    (project.path / "notes.txt").touch()
    words = ("--category=cpu", "--sha=main", "--build", "--push", "--registry=127.0.0.1:1/none")
    assert "edits are not pushed" in machine.run("test", *words, "--project", project.path, code=2).stderr
    assert not machine.records()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("test", "--project=nowhere"), "neither a folder nor the address"),
        (("test", "--project=.", "--on=box"), "does not send a project's folder"),
        (("bisect", "--good=main~1", "--project-good=main", "--command=true"), "--project-good applies to --project"),
        (("bisect", "--project=.", "--project-good=main", "--metric=time"), "not with --metric"),
        (("test", "--project=.", "--suite=pytorch", "--category=cpu"), "has PyTorch's own tests"),
    ],
)
def test_what_cannot_work_is_refused(machine, words, said):
    assert said in " ".join(machine.run(*words, code=2).stderr.split())
