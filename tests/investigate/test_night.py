"""`investigate`, on nights that the command line ran. Tests of its decisions alone use the scripted engine."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import yaml

from knobs import knob_file, native, other_native, other_python, python, write_upstream
from lab import NOX, TORCHREPRO, Upstream
from scripted import ScriptedMachine
from torchrepro.bisect.commits.builder import BisectBudget, OutOfTime
from torchrepro.util.state import write_atomically

pytestmark = pytest.mark.slow

FILE = "test/test_night.py"
# The first three fail in one way, so they are one cause. Each of the others is a cause of its own.
_BODY = """
def check(self, name): self.assertEqual(python(name) + native(name), 0)
def test_a1(self): self.check("a")
def test_a2(self): self.check("a")
def test_b(self): self.check("b")
def test_c(self):
    if native("c"): raise ValueError("c is wrong")
def test_d(self):
    if python("d"): raise KeyError("d is wrong")
def test_e(self):
    if python("e"): raise OSError("e is wrong")
"""


@dataclass
class Nights:
    upstream: Upstream
    engine: str
    base: str

    def commit(self, *changes):
        return [self.upstream.commit(files) for files in changes]

    def runner(self, new_machine, **env):
        machine = new_machine(self.upstream.path, **env)
        (machine.config / "suites").mkdir()
        suite = {"extends": "sample", "categories": {"cpu": {"critical": ["test_night"]}}}
        (machine.config / "suites/sample.yml").write_text(yaml.safe_dump(suite))
        return machine

    def run(self, machine, *more, code=1):
        sha = self.upstream.git("rev-parse", "HEAD")
        words = ("--engine", self.engine, "--sha", sha, "--categories=cpu", "--tier=critical", *more)
        return machine.inspect("nightly", *words, code=code)


@pytest.fixture
def nights(sample, tmp_path):
    upstream = write_upstream(sample, tmp_path / "upstream")
    return Nights(upstream, "host", upstream.commit({FILE: knob_file(_BODY)}))


@pytest.fixture
def runner(nights, new_machine, tmp_path):
    return _after_a_green_night(nights, new_machine, tmp_path)


@pytest.fixture
def scripted_runner(nights, tmp_path):
    return _after_a_green_night(nights, lambda path, **env: ScriptedMachine(tmp_path / "machine", path, env), tmp_path)


def _after_a_green_night(nights, new_machine, tmp_path):
    machine = nights.runner(new_machine, TOSSES=str(tmp_path / "tosses"))
    green = nights.run(machine, "--investigate", code=0)["investigation"]
    assert (green["results"], green["conclusion"], green["path"]) == ([], "success", None)
    return machine


def verdicts(document):
    return {result["test"].rpartition("_")[2]: (result["verdict"], result["commits"]) for result in document["results"]}


def test_each_cause_is_searched_once_cheapest_first_and_its_culprit_is_tried_on_the_rest(nights, runner):
    _, a, _, c, b, e, _ = nights.commit(
        other_native(), python("a") | python("d"), other_native(), native("c"), python("b"), python("e"), other_native()
    )
    red = nights.run(runner)["runs"][1]
    record = Path(red["path"], "run.json").read_bytes()
    done = runner.call(*NOX, "-s", "investigate", "--", *runner.options, "--json")
    expected = {"a1": a, "a2": a, "b": b, "c": c, "d": a, "e": e}
    assert verdicts(done.json) == {name: ("culprit", [commit]) for name, commit in expected.items()}

    before_compiling = done.stderr.partition("Compiling ")[0]
    assert all(f"Suspect for {FILE}::T::test_{name}: " in before_compiling for name in ("a1", "d", "e"))
    assert "test_c: A C++ change or a dependency caused it" in before_compiling
    assert "test_a2" not in before_compiling
    assert f"Suspect for {FILE}::T::test_a2" not in done.stderr  # It had no search of its own.
    for result in done.json["results"]:
        runs = {seen["where"][:12]: (seen["failed"] > 0, seen["passed"] > 0) for seen in result["evidence"][::-1]}
        parent = nights.upstream.git("rev-parse", f"{result['commits'][0]}^")
        assert (runs[parent[:12]], runs[result["commits"][0][:12]]) == ((False, True), (True, False))

    assert Path(red["path"], "run.json").read_bytes() == record
    assert not list(runner.home.glob("holds/investigate-*"))
    again = runner.inspect("investigate")
    assert (again["results"], again["probes"]) == (done.json["results"], 0)
    report = runner.inspect("report")
    assert report["conclusion"] == "failure"
    assert Path(report["markdown"]).read_text().startswith("## ❌ Failed: 6 new failures, 4 culprits")
    assert len(report["drafts"]) == 4


def test_a_culprit_is_not_credited_with_a_break_that_was_mended_or_with_a_flaky_test(nights, scripted_runner):
    runner = scripted_runner
    # test_e fails on any commit once the file of tosses is there: at first always, then every other time.
    coin = "t = open(os.environ['TOSSES'], 'a'); t.write('x'); return t.tell() < 10 or t.tell() % 2"
    tosses = Path(runner.env["TOSSES"])
    nights.commit(python("e", f"if not os.path.exists(os.environ['TOSSES']): return 0\n    {coin}"))
    nights.run(runner, code=0)
    a, _, b, _ = nights.commit(python("a") | python("b"), python("b", None), python("b", "return 2"), other_python())
    tosses.touch()
    night = nights.run(runner, "--investigate")
    found = verdicts(night["investigation"])
    assert (found["a1"], found["a2"], found["b"]) == (("culprit", [a]), ("culprit", [a]), ("culprit", [b]))
    assert found["e"] == ("flaky", [])
    assert night["conclusion"] == "failure"


def test_a_culprit_that_was_mended_is_not_blamed_for_the_next_break(nights, runner):
    def investigated():
        return verdicts(nights.run(runner, "--investigate")["investigation"])

    crash = "os.kill(os.getpid(), {})".format
    d, e = nights.commit(python("d"), python("e", crash(11)))
    assert investigated() == {"d": ("culprit", [d]), "e": ("culprit", [e])}
    nights.upstream.git("revert", "--no-edit", d)
    d, _, e = nights.commit(python("d", "return 2"), python("e", None), python("e", crash(6)))
    assert investigated() == {"d": ("culprit", [d]), "e": ("culprit", [e])}


def test_a_file_that_fails_as_a_whole_again_is_a_new_failure(nights, scripted_runner):
    runner = scripted_runner
    for _ in range(2):
        broken, _ = nights.commit({FILE: "import absent\n" + knob_file(_BODY)}, other_python())
        assert verdicts(nights.run(runner, "--investigate")["investigation"]) == {"night.py": ("culprit", [broken])}
        assert [test["id"] for test in runner.inspect("triage")["new"]] == [FILE]
        nights.commit({FILE: knob_file(_BODY)})
        nights.run(runner, code=0)


def test_what_the_time_leaves_goes_on_the_next_night_and_an_answer_lasts_while_the_failure_does(nights, runner):
    a, d, _ = nights.commit(python("a"), python("d"), other_python())
    first = nights.run(runner)["runs"][1]["id"]
    cut = runner.inspect("investigate", "--max-time=1s")
    assert cut["out_of_budget"]
    assert {result["why_open"][:16] for result in cut["results"]} == {"The time ran out"}
    assert set(cut) == set(runner.inspect("bisect", "--max-time=1s", code=4))

    nights.commit(other_python())
    nights.run(runner)
    assert runner.inspect("triage")["new"] == []
    summary = Path(runner.inspect("report")["markdown"]).read_text()
    line = next(line for line in summary.splitlines() if line.startswith("scripts/invoke bisect") and "test_d" in line)
    assert verdicts(runner.call(*TORCHREPRO, *shlex.split(line)[1:], "--json").json) == {"d": ("culprit", [d])}
    second = runner.inspect("investigate")
    assert verdicts(second) == {"a1": ("culprit", [a]), "a2": ("culprit", [a]), "d": ("culprit", [d])}
    assert {result["since"] for result in second["results"]} == {first}

    nights.commit(python("a", None))
    third = nights.run(runner, "--investigate")["investigation"]
    assert (verdicts(third), third["compiles"], third["probes"] > 0) == ({"d": ("culprit", [d])}, 0, True)

    other, _ = nights.commit(python("d", "raise MemoryError('of another kind')"), other_python())
    assert verdicts(nights.run(runner, "--investigate")["investigation"]) == {"d": ("changed-failure", [other])}


def test_runners_with_nothing_in_common_but_the_registry_finish_one_search(
    nights, new_machine, registry_server, repository
):
    nights.engine = "podman"
    one, other, reader = (
        nights.runner(new_machine, **registry_server.env, TORCHREPRO_REGISTRY=repository, GITHUB_RUN_ID=number)
        for number in "133"
    )
    nights.run(one, "--push", code=0)
    _, a, _ = nights.commit(other_native(), python("a"), other_native())
    one.env["GITHUB_RUN_ID"] = "2"
    red = nights.run(one, "--push")["runs"][1]["id"]
    tags = set(registry_server.tags(repository))
    suspects = one.inspect("investigate", "actions-2", "--push", "--max-compiles=0")
    assert verdicts(suspects) == dict.fromkeys(("a1", "a2"), ("suspect", [a]))
    assert set(registry_server.tags(repository)) - tags == {f"answers-{red}"}
    assert one.inspect("investigate", "actions-2", "--max-compiles=0")["probes"] == 0

    nights.commit(other_python())
    one.env["GITHUB_RUN_ID"] = "3"
    nights.run(one, "--push")

    def heading():
        return Path(reader.inspect("report", "actions-3")["markdown"]).read_text().split("\n\n")[1]

    assert heading().startswith(f"### Unchecked suspect: `{a[:12]}`")
    culprits = other.inspect("investigate", "actions-3", "--push")
    assert (verdicts(culprits), culprits["compiles"]) == (dict.fromkeys(("a1", "a2"), ("culprit", [a])), 1)
    assert heading().startswith(f"### Culprit: `{a[:12]}`")
    assert [json.loads(path.read_bytes())["purpose"] for path in other.home.glob("runs/*/run.json")] == ["bisect"]


def test_each_night_proves_its_answers_again_and_finds_a_second_break_with_the_same_error(nights, scripted_runner):
    runner = scripted_runner
    _, d, e, _ = nights.commit(other_native(), python("d"), python("e"), other_native())
    first = nights.run(runner, "--investigate")
    assert verdicts(first["investigation"]) == {"d": ("culprit", [d]), "e": ("culprit", [e])}
    (held,) = (json.loads(path.read_bytes()) for path in runner.home.glob("holds/*"))
    for name in [name for name, image in runner.store.images.items() if image.labels and image.id not in held]:
        del runner.store.images[name]  # As gc may.

    _, second, a, _ = nights.commit(python("d", "return 0"), python("d", "return 1 + 0"), python("a"), other_python())
    tonight = nights.run(runner)["runs"][1]["id"]
    with mock.patch.object(BisectBudget, "check_time", side_effect=OutOfTime):
        cut = runner.inspect("investigate")
    assert [(one["commits"], one["checked"]) for one in cut["results"][2:]] == [([d], False), ([e], False)]
    assert all("unchecked since" in one["notes"][0] and "time ran out" in one["why_open"] for one in cut["results"][2:])
    assert "drafts" not in runner.inspect("report")

    done = runner.run("investigate", "--json", "--max-compiles=0")
    expected = {"a1": a, "a2": a, "d": second, "e": e}
    assert verdicts(done.json) == {name: ("culprit", [commit]) for name, commit in expected.items()}
    since = [tonight, tonight, tonight, first["runs"][1]["id"]]
    assert [(one["since"], one["checked"]) for one in done.json["results"]] == [(night, True) for night in since]
    assert done.stderr.rindex("test_a2: ") < min(done.stderr.index(f"test_{name}: ") for name in "de")
    drafts = {Path(path).name for path in runner.inspect("report")["drafts"]}
    assert drafts == {f"upstream-{commit[:12]}.md" for commit in (a, second, e)}


def test_the_answers_are_saved_whole_twice_however_many_there_are_and_survive_a_kill(nights, scripted_runner):
    runner = scripted_runner
    a, d, e = nights.commit(python("a"), python("d"), python("e"))
    nights.run(runner)
    whole = []

    def save_only_once(path, content):
        whole.append(path)
        if len(whole) == 1:  # The last save never happens, as after a kill.
            return write_atomically(path, content)
        raise SystemExit

    with mock.patch("torchrepro.answers.stored.write_atomically", save_only_once), pytest.raises(SystemExit):
        runner.run("investigate")
    assert sum(answer["finding"]["unfinished"] for answer in json.loads(whole[0].read_bytes())["answers"]) == 3
    done = runner.inspect("investigate")
    found = {name: ("culprit", [commit]) for name, commit in {"a1": a, "a2": a, "d": d, "e": e}.items()}
    assert (verdicts(done), done["probes"]) == (found, 0)
    assert list(runner.home.glob("answers/*")) == whole[:1]
