"""Bisect a script between versions, against a local index of the sample."""

import shlex
import signal
from math import log2

import pytest

from lab import wait_for
from nightly_index import edit_wheel
from published_index import RELEASES, asserts, environment, reads
from small_wheels import wheel

ENDS = ("--good", "2.0.0", "--bad", "2.11.0")


def releases(found):
    return found["good_release"], found["bad_release"]


def nights(user, found):
    by_date = {day: place for place, day in user.index.nights.items()}
    return tuple(by_date[found[side]["date"]] for side in ("good_night", "bad_night"))


def without_history(user):
    user.machine.env["TORCHREPRO_UPSTREAM"] = "no-such-folder"


def only_releases(user):
    without_history(user)
    user.configure(nights="none")


@pytest.mark.parametrize("engine", ["host", "podman"])
def test_releases_then_nights_then_the_commit_in_one_command(user, engine, request):
    if engine == "podman":
        request.getfixturevalue("python_image")
    done = user.bisect(asserts("a"), *ENDS, engine=None if engine == "podman" else engine)
    found = done.found
    assert (found["verdict"], found["commits"]) == ("culprit", [user.index.commits[8, 2][1]])
    assert (releases(found), nights(user, found)) == (("2.7.0", "2.8.0"), ((8, 1), (8, 2)))
    assert (done.json["compiles"], found["by_compiling"], user.machine.records()[-1]["host"]["engine"]) == (
        0,
        "",
        engine,
    )
    assert done.stderr.index("First bad release: 2.8.0.") < done.stderr.index("Going on over the 6 nights")
    assert "The first bad release is 2.8.0, and the last good one 2.7.0." in done.json["markdown"]
    assert len(user.downloaded() & {*RELEASES}) <= log2(len(RELEASES)) + 3
    proof = [one for one in found["evidence"] if one["where"] in ("2.7.0+cpu", "2.8.0+cpu")]
    assert min(proof[0]["passed"], proof[1]["failed"]) >= 5
    images = user.machine.home.glob("cache/packages/*/image.json")
    assert len(list(images)) == len(found["versions"])  # The commits' own are gone.


def test_a_cpp_change_ends_in_a_range_and_the_command_that_goes_on(user):
    found = user.bisect(asserts("b"), *ENDS, "--env", "A=1").found
    commits = user.index.commits
    assert (found["verdict"], nights(user, found)) == ("range", ((8, 2), (8, 3)))
    assert commits[8, 3][1] in found["commits"]
    assert (
        found["comparison"] == f"https://github.com/pytorch/pytorch/compare/{commits[8, 2][-1]}...{commits[8, 3][-1]}"
    )
    line = shlex.split(found["by_compiling"])
    assert line[1:4] == ["bisect", "--platform", "cpu"]
    (found,) = user.call(*line[1:], "--platform=sample", "--engine=host", "--json").json["results"]
    assert (found["verdict"], found["commits"]) == ("culprit", [commits[8, 3][1]])


def test_where_the_nights_have_expired_the_commits_are_searched_between_the_releases(user):
    found = user.bisect(asserts("old"), *ENDS).found
    assert (releases(found), found["good_night"]) == (("2.2.0", "2.3.0"), None)
    assert (found["verdict"], found["commits"]) == ("suspect", [user.index.commits[3, 0][1]])
    assert found["by_compiling"]


def test_with_no_history_and_no_nights_it_gives_what_it_proved(user):
    without_history(user)
    user.server.fails = lambda path: 403 if "nightly" in path else None
    done = user.bisect(asserts("a"), *ENDS)
    found = done.found
    assert (found["verdict"], found["commits"], releases(found)) == ("range", [], ("2.7.0", "2.8.0"))
    assert found["comparison"].endswith("/pytorch/pytorch/compare/v2.7.0...v2.8.0")
    assert "--good v2.7.0 --bad v2.8.0" in found["by_compiling"]
    assert [note.partition(".")[0] for note in found["notes"]] == [
        "The nights were not searched",
        "The commits were not searched",
    ]
    assert "It is good on torch 2.7.0+cpu, and is bad on 2.8.0+cpu." in done.json["markdown"]
    assert found["comparison"] in (user.machine.home / "runs" / done.json["path"] / "bisect.html").read_text()


def test_with_no_ends_it_starts_at_the_latest_nightly_and_looks_back(user):
    found = user.bisect(asserts("new")).found
    assert (found["commits"], releases(found)) == (user.index.commits[12, 1], ("2.11.0", None))
    only_releases(user)
    assert releases(user.bisect(asserts("old"), "--bad=2.9.0").found) == ("2.2.0", "2.3.0")
    found = user.bisect("assert False\n", "--bad=2.4.0").found
    assert (found["verdict"], found["bad_release"]) == ("already-failing", None)
    assert "No release is good, back to 2.0.0+cpu." in found["notes"][0]


def test_two_nights_need_no_release(user):
    ends = ("--good", user.index.nights[8, 0], "--bad", user.index.nights[9, 2])
    assert user.bisect(asserts("a"), *ends).found["commits"] == [user.index.commits[8, 2][1]]
    assert not user.downloaded() & {*RELEASES}


def test_find_fix(user):
    done = user.bisect(asserts("fixed"), "--bad=2.3.0", "--find-fix")
    assert (done.found["verdict"], done.found["commits"]) == ("fix", user.index.commits[9, 1][:1])
    assert "The first fixed release is 2.9.0, and the last bad one 2.8.0." in done.json["markdown"]


def test_ends_the_wrong_way_round_get_the_command_that_works(user):
    only_releases(user)
    said = user.bisect(asserts("fixed"), "--good=2.11.0", "--bad=2.3.0", code=2).stderr
    assert user.downloaded() == set()
    found = user.bisect(asserts("fixed"), "--good=2.3.0", "--bad=2.11.0").found
    assert found["verdict"] == "not-reproduced"
    assert found["next_command"].partition(" ")[2] in said
    (found,) = user.call(*shlex.split(found["next_command"])[1:], "--json").json["results"]
    assert releases(found) == ("2.9.0", "2.8.0")


def test_a_metric(user):
    text = reads("a") + "print('cost', 100 + 50 * value + 20 * python('old'))\n"
    done = user.bisect(text, *ENDS, "--metric", r"cost (\d+)")
    found = done.found
    assert (found["verdict"], found["commits"]) == ("culprit", [user.index.commits[8, 2][1]])
    assert (releases(found), nights(user, found)) == (("2.7.0", "2.8.0"), ((8, 1), (8, 2)))
    assert "It also changes from 2.2.0+cpu to 2.3.0+cpu." in found["notes"]
    only_releases(user)
    done = user.bisect(text, "--bad=2.5.0", "--metric", r"cost (\d+)")
    assert (done.found["verdict"], releases(done.found)) == ("range", ("2.2.0", "2.3.0"))
    assert "2.2.0+cpu to 2.3.0+cpu" in done.json["markdown"]
    assert user.bisect(text, "--good=2.4.0", "--bad=2.7.0", "--metric", r"cost (\d+)").found["verdict"] == "no-change"


def test_a_script_that_only_prints_is_told_the_bad_if_that_finds_it(user):
    text = reads("a") + "import time\nprint(time.time())\nprint('WRONG (1.5)' if value else 'right')\n"
    found = user.bisect(text, *ENDS).found
    assert found["verdict"] == "not-reproduced"
    assert found["notes"][0].startswith("Only the bad end prints 'WRONG (1.5)'. Only the good end prints 'right'.")
    advised = shlex.split(found["notes"][0].rpartition(" add ")[2])
    assert user.bisect(text, *ENDS, *advised).found["commits"] == [user.index.commits[8, 2][1]]


def test_with_bad_if_a_crash_is_not_good(user):
    only_releases(user)
    text = reads("a") + "import torch\nassert '2.7.0' not in torch.__version__\nprint('WRONG' if value else 'right')\n"
    found = user.bisect(text, *ENDS, "--bad-if=WRONG").found
    assert (releases(found), found["untested"]) == (("2.6.0", "2.8.0"), ["2.7.0+cpu"])


def test_a_package_that_is_pinned_to_torch_follows_each_release(user):
    found = user.bisect("import vision\n" + asserts("old"), *ENDS, "--pip", "vision").found
    assert (releases(found), found["commits"]) == (("2.2.0", "2.3.0"), [user.index.commits[3, 0][1]])
    assert "--pip vision" in found["by_compiling"]


@pytest.mark.parametrize("text", ["import vision\n", "import torch\nprint(\n"])
def test_a_script_that_cannot_start_gets_no_verdict_on_pytorch(user, text):
    found = user.bisect(text, *ENDS, code=4).found
    assert (found["verdict"], found["posterior"]) == ("inconclusive", None)
    assert ("--pip vision" in found["notes"][-1]) == ("vision" in text)


def test_a_release_that_does_not_install_or_import_is_skipped_and_named(user):
    only_releases(user)
    index = user.index
    edit_wheel(index.release("2.7.0"), "METADATA", "Requires-Dist: withdrawn\n")
    for version in ("2.8.0", "2.11.0"):
        edit_wheel(index.release(version), "torch/__init__.py", "raise ImportError('libgomp.so.1 is missing')\n")
    for file in (index.release("2.6.0"), *index.folder.glob("pypi/torch/torch-2.6.0-*")):
        file.rename(file.with_name(file.name.replace("py3-none", "cp38-cp38")))
    index.list_all()
    done = user.bisect(asserts("a"), *ENDS)
    found = done.found
    assert (releases(found), found["untested"]) == (("2.5.0", "2.9.0"), ["2.6.0+cpu", "2.7.0+cpu", "2.8.0+cpu"])
    notes = dict(note.split(" was skipped. ") for note in found["notes"] if " was skipped. " in note)
    assert notes["2.6.0+cpu"].startswith("It has no wheel for Python 3.")
    assert "withdrawn" in notes["2.7.0+cpu"]
    assert notes["2.8.0+cpu"] == notes["2.11.0+cpu"] == "torch does not import: ImportError: libgomp.so.1 is missing"
    assert "first bad release" not in done.output.lower()


def test_a_dead_link_in_the_index_skips_its_release(user):
    only_releases(user)
    user.server.fails = lambda path: 403 if "2.7.0" in path else None
    found = user.bisect(asserts("a"), *ENDS).found
    assert (releases(found), found["untested"]) == (("2.6.0", "2.8.0"), ["2.7.0+cpu"])


def test_a_release_that_was_installed_long_ago_gets_the_same_packages_as_the_others(user):
    only_releases(user)
    text = "import tool\nassert tool.VERSION == 2\n"
    user.run(text, "--torch=2.0.0", "--pip=tool")
    wheel(user.index.folder / "pypi/tool", "tool", "3")
    assert user.bisect(text, *ENDS, "--pip=tool").found["verdict"] == "already-failing"


@pytest.mark.parametrize("metric", [(), ("--metric", r"cost (\d+)")])
def test_a_package_that_only_the_older_releases_hold_back_is_blamed_and_no_release(user, metric):
    user.configure(constraints={"<2.3": ["tool<2"]})
    text = "import tool\n" + ("print('cost', tool.VERSION)\n" if metric else "assert tool.VERSION == 1\n")
    done = user.bisect(text, *ENDS, "--pip=tool", *metric)
    assert (done.found["verdict"], releases(done.found), done.found["commits"]) == ("environment", (None, None), [])
    assert done.found["packages"] == [{"name": "tool", "before": "1", "after": "2"}]
    assert "first bad release" not in done.output.lower()


@pytest.mark.parametrize(("needs_it", "verdict"), [(False, "environment"), (True, "range")])
def test_a_package_that_the_bad_release_asks_for_is_held_back_all_the_same(user, needs_it, verdict):
    """As torch 2.6.0 pins sympy to 1.13.1, and 2.7.0 wants a later one."""
    only_releases(user)
    user.configure(nights="none", constraints={"<2.3": ["tool<2"], ">=2.3": ["tool>=2"]})
    if needs_it:
        edit_wheel(user.index.release("2.3.0"), "torch/__init__.py", "import tool\nassert tool.VERSION == 2\n")
    found = user.bisect("import tool\nassert tool.VERSION == 1\n", "--good=2.2.0", "--bad=2.3.0", "--pip=tool").found
    is_doubted = "These packages differ too, and are not ruled out: tool." in found["notes"]
    assert (found["verdict"], is_doubted, found["versions"]) == (verdict, needs_it, ["2.2.0+cpu", "2.3.0+cpu"])
    if not needs_it:
        found = user.bisect(asserts("old"), "--good=2.2.0", "--bad=2.3.0", "--pip=tool").found
        assert (releases(found), [note for note in found["notes"] if "ruled out" in note]) == (("2.2.0", "2.3.0"), [])


def test_a_release_on_which_the_tests_are_skipped_is_not_good(user):
    only_releases(user)
    text = reads("old") + "import unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n"
    text += "        self.fail() if value else self.skipTest('no')\nunittest.main()\n"
    assert user.bisect(text, "--good=2.2.0", "--bad=2.3.0", code=None).found["verdict"] == "inconclusive"


def test_a_release_with_another_error_is_never_called_good(user):
    only_releases(user)
    text = "import torch\nif '2.8.0' in torch.__version__:\n    raise KeyError('other')\n" + asserts("old")
    assert releases(user.bisect(text, "--bad=2.9.0").found) == ("2.2.0", "2.3.0")
    done = user.bisect(text, "--good=2.8.0", "--bad=2.11.0")
    assert (releases(done.found), done.found["bad_version"]) == ((None, None), "2.9.0+cpu")
    assert "It fails in another way on torch 2.8.0+cpu" in done.json["markdown"]
    assert "good on" not in done.output


def test_two_environments_with_one_torch_get_their_differences_and_need_no_index(user):
    for side, version in (("old", "1"), ("new", "2")):
        environment(
            user.machine.path / side / ".venv", user.index.release("2.3.0"), wheel(user.machine.path, "tool", version)
        )
    done = user.bisect("import tool\nassert tool.VERSION == '1'\n", "--good=old/.venv", "--bad=new/.venv")
    assert done.found["packages"] == [{"name": "tool", "before": "1", "after": "2"}]
    assert done.found["verdict"] == "environment"
    assert (releases(done.found), done.found["comparison"], user.server.asked) == ((None, None), "", [])
    assert "are both" in user.bisect("pass", "--good=old/.venv", "--bad=old/.venv/", code=2).stderr


def test_a_release_that_cannot_use_the_gpu_is_skipped_and_does_not_pass_on_the_cpu(user):
    only_releases(user)
    user.machine.show_gpus(1)
    for version in RELEASES:
        count = f"def device_count(): return {int(version != '2.8.0')}\n"
        edit_wheel(user.index.add_build(version, "cu126"), "torch/cuda/__init__.py", count)
    user.index.list_all()
    found = user.bisect(reads("a") + "import torch\nassert not (value and torch.cuda.device_count())\n", *ENDS).found
    assert (releases(found), found["untested"]) == (("2.7.0", "2.9.0"), ["2.8.0+cu126"])
    assert "--platform cuda --category sgpu" in found["by_compiling"]


def test_an_index_that_fails_in_mid_search_is_an_error_and_skips_nothing(user):
    only_releases(user)
    user.server.fails = lambda path: 503 if ".whl" in path and "2.0.0" not in path and "2.11.0" not in path else None
    done = user.bisect(asserts("a"), *ENDS, code=3)
    assert (done.found, "Skipping" in done.stderr) == (None, False)


def test_a_script_that_fails_at_random_blames_no_release(user):
    only_releases(user)
    user.machine.env["TORCHREPRO_PARALLEL"] = "1"
    coin = "import os\nwith open(os.environ['TOSSES'], 'a') as f:\n    f.write('x')\n    assert f.tell() % 3 != 1\n"
    found = user.bisect(coin, *ENDS, "--env", f"TOSSES={user.machine.path / 'tosses'}", code=None).found
    assert found["verdict"] in ("flaky", "inconclusive")
    assert (found["bad_release"], found["bad_version"]) == (None, None)


def test_ctrl_c_in_a_later_stage_keeps_the_release(user):
    machine, hangs = user.machine, "import time, torch\n'dev' in torch.__version__ and time.sleep(600)\n"
    with machine.started(
        *machine.launcher, "bisect", *ENDS, "--engine=host", "--script", user.script(hangs + asserts("a"))
    ) as process:
        wait_for(lambda: b"Using torch 2.8.0.dev" in (machine.path / "output.txt").read_bytes())
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    (page,) = machine.home.glob("runs/*/bisect.md")
    assert "The first bad release is 2.8.0" in page.read_text()


def test_a_dry_run_lists_the_releases_and_downloads_nothing(user):
    (estimate,) = user.bisect(asserts("a"), *ENDS, "--dry-run").json["estimates"]
    assert (estimate["versions"], user.downloaded()) == ([f"{version}+cpu" for version in RELEASES], set())


def test_a_platforms_own_commits_take_pip_and_bad_if_too(user):
    good, culprit, bad = user.index.commits[8, 2]
    ends = ("--platform=sample", "--good", good, "--bad", bad)
    text = "import tool\n" + reads("a") + "print('WRONG' if value else 'right')\n"
    found = user.bisect(text, *ends, code=4).found
    assert (found["verdict"], "--pip tool" in found["notes"][-1]) == ("inconclusive", True)
    assert "add --bad-if=WRONG" in user.bisect(text, *ends, "--pip=tool").found["notes"][0]
    assert user.bisect(text, *ends, "--pip=tool", "--bad-if=WRONG").found["commits"] == [culprit]


def test_a_dependency_that_one_night_moved_is_the_answer_and_no_commit(user):
    first_bad = user.index.nights[8, 4].replace("-", "")
    for file in user.index.folder.glob("whl/nightly/cpu/torch/*.whl"):
        edit_wheel(file, "METADATA", f"Requires-Dist: tool=={1 + (file.name.partition('.dev')[2] >= first_bad)}\n")
    ends = ("--good", user.index.nights[8, 0], "--bad", user.index.nights[9, 2])
    found = user.bisect("import tool\nassert tool.VERSION == 1\n", *ends).found
    assert (found["verdict"], found["commits"], nights(user, found)) == ("environment", [], ((8, 3), (8, 4)))
    assert any(change["name"].endswith("tool") for change in found["packages"])
