import random
import shlex
import shutil
import signal

import pytest
import yaml

from lab import TORCHREPRO, Machine, Upstream, case_file, wait_for
from torchrepro.probe.trials import Trial
from torchrepro.repro.polluter import MAX_SEARCH_RUNS, PolluterSearch
from torchrepro.results.order import Predecessors

FAILED, PASSED = Trial("failed", "wrong"), Trial("passed")


def name(number):
    return f"test/test_x.py::T::test_{number}"


def search(check, count, known=(), in_process=None):
    """`check` gets the numbers of the earlier tests, in order. Returns the polluters' numbers and the search's end."""
    tests = [name(number) for number in range(count)]

    def numbers(names):
        return [int(test.rpartition("_")[2]) for test in names]

    def run_after(names):
        result = check(numbers(names))
        return result if isinstance(result, Trial) else FAILED if result else PASSED

    searching = PolluterSearch(run_after, FAILED.signature, lambda line: None)
    earlier = Predecessors(tests, tests[-(in_process or count) :])
    found = searching.find(lambda: earlier, [list(map(name, tests)) for tests in known])
    return numbers(found.polluters), found, searching.runs


@pytest.mark.parametrize(("count", "most"), [(1, 13), (100, 30), (20_000, 42)])
def test_one_polluter_takes_few_runs(count, most):
    for polluter in {0, count // 3, count - 1}:
        found, _, runs = search(lambda ran, polluter=polluter: polluter in ran, count)
        assert (found, runs <= most) == ([polluter], True)


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda ran: {5, 700} <= set(ran), [5, 700]),
        (lambda ran: {5, 6, 900} <= set(ran), [5, 6, 900]),
        (lambda ran: 5 in ran or 700 in ran, [700]),
        (lambda ran: [n for n in ran if n in (5, 400, 700, 401)][-1:] in ([5], [700]), [700]),  # Two clean up.
    ],
)
def test_the_set_is_the_smallest(check, expected):
    assert search(check, 1000)[0] == expected


def test_a_known_polluter_is_tried_first_and_must_be_proved_again():
    found, _, runs = search(lambda ran: 5 in ran, 1000, known=[[9], [5]])
    assert (found, runs <= 15) == ([5], True)
    assert search(lambda ran: 5 in ran, 1000, known=[[5, 9]])[0] == [5]


def test_other_processes_are_searched_only_if_its_own_is_clean():
    assert search(lambda ran: 5 in ran, 100, in_process=10)[0] == [5]


@pytest.mark.parametrize(
    ("check", "why"),
    [
        (lambda ran: True, "collecting its whole file"),
        (lambda ran: False, "did not fail after the 50 tests"),
        (lambda ran: Trial("absent"), "behaves differently"),
        (lambda ran: Trial("failed", "another") if 5 in ran else False, "did not fail after"),
        (lambda ran: len(ran) == 50 or (bool(ran) and Trial("absent")), "did not settle"),
        (lambda ran: len(ran) == 50, "runs did not settle"),
    ],
)
def test_nobody_is_named_without_evidence(check, why):
    found, pollution, runs = search(check, 50)
    assert (found, why in pollution.why_none, runs <= MAX_SEARCH_RUNS) == ([], True, True)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.8])
def test_a_flaky_test_has_no_polluter(rate):
    coin = random.Random(0)
    ends = [search(lambda ran: coin.random() < rate, 20) for _ in range(30)]
    assert [found for found, _, _ in ends if found] == []
    assert any(pollution.is_flaky for _, pollution, _ in ends)


# The runner starts a new process after each failure, so only a file outlasts a victim.
FILES = {
    "test/test_pair.py": case_file("""
state = set()
locals().update({f"test_a{n}": lambda self: None for n in range(1500)})
def test_a1000_first(self): self.state.add(1)
def test_a200_second(self): self.state.add(2)
def test_a0_too_early(self): self.state.update((1, 2))
def test_a0_z_cleans(self): self.state.clear()
def test_b_victim(self): self.assertLess(len(self.state), 2)
def test_c_cleans(self): self.state.clear()
"""),
    "test/test_files.py": case_file("""
def test_a(self): pass
def test_b_fails(self):
    open("left", "w").close()
    raise KeyError("its own")
def test_c(self): pass
def test_d_victim(self): self.assertFalse(os.path.exists("left"))
def test_e_victim(self): self.assertFalse(os.path.exists("left"))
"""),
    "test/test_crash.py": case_file(
        "def test_a(self): pass\ndef test_victim(self): Other.leaked and os.kill(os.getpid(), signal.SIGSEGV)"
    ).replace(
        "class T(",
        "class Other(TestCase):\n    leaked = False\n    def test_0_dies(self): os.abort()\n"
        "    def test_leaks(self): Other.leaked = True\n\nclass T(",
    ),
    "test/test_collected.py": case_file(
        "def test_a(self): pass\ndef test_victim(self): self.assertTrue('--pytest-single-test' in str(sys.argv))"
    ),
}


@pytest.fixture(scope="module")
def polluted(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("polluted")
    upstream = Upstream(shutil.copytree(sample.path, folder / "upstream"))
    machine = Machine(folder / "machine", upstream.path)
    machine.record = machine.test(upstream.commit(FILES), "--build", "--engine=host", "-i", *FILES, code=1)
    return machine


def repro(machine, *tests, more=("--repeat=2",), code=1):
    named = (f"--test=test/test_{test}" for test in tests)
    return machine.run("repro", machine.record["id"], *named, *more, "--json", "--quiet", code=code)


def polluters(result):
    return [test.partition("::")[2] for test in result["polluted_by"]]


@pytest.mark.slow
def test_a_pair_among_many_is_found_and_the_printed_lines_show_it(polluted):
    done = repro(polluted, "pair.py::T::test_b_victim", more=())
    (result,) = done.json["results"]
    assert (result["verdict"], polluters(result)) == ("order-dependent", ["T::test_a1000_first", "T::test_a200_second"])
    assert "it fails after 1,504 earlier tests" in done.stderr
    command, _, shell, change_folder = (line.strip() for line in done.stderr.splitlines()[-4:])
    assert command == "python test/test_pair.py T.test_a1000_first T.test_a200_second T.test_b_victim"
    typed = f"{change_folder}\n{command}\n".encode()
    assert "FAIL: test_b_victim" in polluted.call(*TORCHREPRO, *shlex.split(shell)[1:], input=typed, code=1).output


@pytest.mark.slow
def test_a_failing_polluter_of_another_process_is_found_for_each_victim(polluted):
    done = repro(polluted, "files.py::T::test_d_victim", "files.py::T::test_e_victim", more=("--repeat=1",))
    assert [polluters(result) for result in done.json["results"]] == [["T::test_b_fails"]] * 2
    assert all(result["command"] for result in done.json["results"])
    assert "Run 2: it fails after T::test_b_fails" in done.stderr.partition("make test/test_files.py::T::test_e")[2]


@pytest.mark.slow
def test_a_crash_leaves_no_report_and_collection_leaves_no_polluter(polluted):
    done = repro(polluted, "crash.py::T::test_victim", "collected.py::T::test_victim", more=("--repeat=1",))
    results = {result["test"].partition("::")[0]: result for result in done.json["results"]}
    crash, collected = results["test/test_crash.py"], results["test/test_collected.py"]
    assert (polluters(crash), crash["command"].split()[2:]) == (
        ["Other::test_leaks"],
        ["Other.test_leaks", "T.test_victim"],
    )
    assert (collected["verdict"], collected["polluted_by"], collected["command"]) == ("order-dependent", [], "")
    assert "collecting its whole file" in collected["note"]


@pytest.mark.slow
def test_the_search_runs_on_the_edits_and_can_be_stopped(polluted, tmp_path):
    (tmp_path / "test").mkdir()
    body = "def test_a_new(self): T.bad = 1\ndef test_b_victim(self): self.assertLess(2 * hasattr(T, 'bad'), 2)"
    (tmp_path / "test/test_pair.py").write_text(case_file(body))
    variables = ("--env=WORDS=a b", "--env=MY_TOKEN=hush-hush")
    done = repro(polluted, more=("--test=T.test_b_victim", "--repeat=1", "--src", tmp_path, *variables))
    (result,) = done.json["results"]
    assert result["command"] == "WORDS='a b' python test/test_pair.py T.test_a_new T.test_b_victim"
    assert "hush-hush" not in done.output
    assert f"--src {tmp_path}" in done.stderr.splitlines()[-2]

    output = polluted.path / "output.txt"
    with polluted.started(*TORCHREPRO, "repro", polluted.record["id"], "--flaky", "--repeat=1", "-q") as process:
        wait_for(lambda: "Run 1:" in output.read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert "The search for a polluter did not finish." in output.read_text()
    assert polluted.records()[-1]["conclusion"] == "cancelled"


def test_a_polluter_in_an_external_suite_is_found(podman, machine, sample, wheels, tmp_path):
    suite = Upstream(tmp_path / "suite")
    suite.path.mkdir()
    suite.git("init", "--quiet")
    tests = """import pytest
state = []
@pytest.mark.parametrize("text", ["a b", "c"])
def test_z(text): state.append(text)
def test_victim(): assert not state.count("a b")
"""
    external = {"repository": str(suite.path), "commit": suite.commit({"ops/test_ops.py": tests}), "paths": ["ops"]}
    settings = {"external": external, "categories": {"cpu": {}}, "env": {"PIP_NO_INDEX": 1}}
    (machine.config / "suites").mkdir()
    (machine.config / "suites/ops.yml").write_text(yaml.safe_dump(settings))
    record = machine.test(sample.nights[-2], "--suite=ops", "--packages", wheels, code=1)
    try:
        (result,) = machine.inspect("repro", "--repeat=1", code=1)["results"]
    finally:
        machine.podman("rmi", "--no-prune", record["image"]["id"])
    assert result["polluted_by"] == ["suite/ops/test_ops.py::test_z[a b]"]
    assert "python -m pytest 'ops/test_ops.py::test_z[a b]' ops/test_ops.py::test_victim" in result["command"]
