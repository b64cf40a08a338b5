"""What the workflows promise, read from their text. actionlint and zizmor check the rest."""

import re
import shlex
from itertools import product

import pytest
import yaml

from lab import ROOT, nox_sessions
from torchrepro.config.loader import load_config

# BaseLoader keeps `on` a string.
WORKFLOWS = {
    path.name: yaml.load(path.read_text(), yaml.BaseLoader) for path in (ROOT / ".github/workflows").glob("*.yml")
}
JOBS = {f"{file}:{name}": job for file, workflow in WORKFLOWS.items() for name, job in workflow["jobs"].items()}
WITH_STEPS = sorted(name for name, job in JOBS.items() if "steps" in job)
HOSTED = [name for name in WITH_STEPS if "ubuntu-" in JOBS[name]["runs-on"]]
SELF_HOSTED = [name for name in WITH_STEPS if name not in HOSTED]
SUMMARY = "_nightly.yml:summary"  # It has its caller's permissions.
PROJECT = "_project.yml:test"
PULL_REQUEST = "rhel96-build-test.yml"


def sessions(step):
    call = re.match(r"exec scripts/nox -s (.+?)( -- |$)", step.get("run", ""))
    return shlex.split(call[1].replace("$CATEGORY", "cpu")) if call else []


@pytest.mark.parametrize("name", WITH_STEPS)
def test_a_job_is_bounded_and_pinned_and_takes_inputs_through_the_environment(name):
    job = JOBS[name]
    assert WORKFLOWS[name.partition(":")[0]].get("permissions", {}) == {}
    assert ("permissions" in job) == (name != SUMMARY)
    allowed = {"contents": "read"} | (
        {"issues": "write"} if name == PROJECT else {"actions": "read", "id-token": "write"}
    )
    assert job.get("permissions", {}).items() <= allowed.items()
    assert "timeout-minutes" in job
    for step in job["steps"]:
        assert "${{" not in step.get("run", "")
        assert "run" in step or re.fullmatch(r"actions/[\w/-]+@[0-9a-f]{40}", step["uses"])


@pytest.mark.parametrize("name", SELF_HOSTED)
def test_each_working_step_is_one_nox_call_and_containers_are_always_removed(name):
    steps = [step for step in JOBS[name]["steps"] if "run" in step]
    for step in steps:
        assert sessions(step)
        assert set(sessions(step)) <= set(nox_sessions())
        assert not re.search(r"[;&|`<>\n]|\$\(", step["run"])
    called = {session: step for step in steps for session in sessions(step)}
    if set(called) != {"report"}:
        assert called["finish"]["if"] == "always()"
    assert ("id-token" in JOBS[name].get("permissions", {})) == ("--hud" in str(called.get("report")))


@pytest.mark.parametrize("name", SELF_HOSTED)
def test_a_job_that_builds_or_tests_frees_disk_first_and_knows_its_id_for_the_hud(name):
    steps = [step for step in JOBS[name]["steps"] if "run" in step]
    for at, step in enumerate(steps):
        if {"build", "tests-cpu", "nightly"}.intersection(sessions(step)):
            assert [before["continue-on-error"] for before in steps[:at] if sessions(before) == ["gc"]] == ["true"]
            if name.startswith(("_nightly", "_matrix")):
                assert step["env"]["CHECK_RUN_ID"] == "${{ job.check_run_id }}"


RHEL, WHEELS = ("cuda", "rocm", "cpu"), ("cpu-wheel", "cuda-wheel", "rocm-wheel", "windows-wheel")
PLATFORMS = {"_nightly.yml": RHEL, "_matrix.yml": (*RHEL, *WHEELS, "windows"), "_suite.yml": WHEELS}
PLATFORMS["_project.yml"] = WHEELS
SUITES = {"_suite.yml": ("rccl", "iree-torch-ops", "iree-torch-models"), "_project.yml": ("project.any",)}


@pytest.mark.parametrize("name", [name for name in SELF_HOSTED if not name.startswith(PULL_REQUEST)])
def test_a_job_outlasts_the_limits_of_the_steps_in_it(name):
    """A step's own limit gives a record with the cause. GitHub's cancels the job. The HUD sets a pull request's."""
    file, called = name.partition(":")[0], {session for step in JOBS[name]["steps"] for session in sessions(step)}
    limits = [0]
    for platform, suite in product(PLATFORMS.get(file, ()), SUITES.get(file, [None])):
        config = load_config(platform, None, suite)
        toolchain, build = config.platform.toolchain, config.platform.build
        # A job that builds and tests at once installs a wheel.
        builds = called & {"build", "nightly", "investigate"} and (platform in WHEELS or "tests-cpu" not in called)
        categories = config.suite.categories
        longest = max(
            categories[one].timeout for one in (not suite and config.platform.default_categories) or categories
        )
        tests = longest * bool(called & {"tests-cpu", "nightly"})
        limits.append(tests + ((toolchain.timeout if toolchain else 0) + build.timeout if builds else 0))
    assert max(limits) + 3600 <= int(JOBS[name]["timeout-minutes"]) * 60 <= 24 * 3600  # Its token lasts a day.


@pytest.mark.parametrize("name", HOSTED)
def test_a_hosted_runner_is_not_sent_to_a_folder_of_our_own_runners(name):
    job = JOBS[name]
    given = [scope.get("env", {}) for scope in (WORKFLOWS[name.partition(":")[0]], job, *job["steps"])]
    moves = "startsWith(vars.TORCHREPRO_CONFIG_DIR, '/') && inputs.runner" in job["runs-on"]
    assert moves or not any("TORCHREPRO_CONFIG_DIR" in env for env in given)


def test_a_workflow_that_has_secrets_passes_no_name_in_an_output():
    outputs = {
        output
        for name, job in JOBS.items()
        for output in job.get("outputs", ())
        if "secrets." in str(WORKFLOWS[name.partition(":")[0]])
    }
    assert outputs == {"sha", "digest", "plans"}


def test_only_the_build_step_has_the_subscription_and_pull_requests_have_no_secret():
    steps = [step for name in WITH_STEPS for step in JOBS[name]["steps"]]
    assert [sessions(step) for step in steps if "secrets.RHEL_" in str(step)] == [["build"]]
    assert [scope for scope in (*WORKFLOWS.values(), *JOBS.values()) if "secrets." in str(scope.get("env"))] == []
    assert re.findall("secrets|--push", str(WORKFLOWS[PULL_REQUEST])) == []


def test_a_projects_code_runs_in_no_step_that_has_the_token():
    steps = JOBS[PROJECT]["steps"]
    assert [sessions(step) for step in steps if "github.token" in str(step)] == [["report"]]
    assert "token" not in str(JOBS[PROJECT]["env"])
    assert [sessions(step) for step in steps if "continue-on-error" in step] == [["gc"]]


def test_a_newer_dispatch_cancels_the_same_pull_request():
    concurrency = WORKFLOWS[PULL_REQUEST]["concurrency"]
    assert concurrency["cancel-in-progress"] == "true"
    assert re.findall(r"{{ (.*?) }}", concurrency["group"]) == [
        "github.event.client_payload.payload.pull_request.number"
    ]


def test_triggers_runners_and_timeouts_are_those_of_the_old_repository():
    def inputs(file):
        declared = WORKFLOWS[file]["on"]["workflow_dispatch"]["inputs"]
        return {name: (given.get("default"), *given.get("options", ())) for name, given in declared.items()}

    assert WORKFLOWS["crcr-nightly.yml"]["on"]["schedule"] == [{"cron": "30 8 * * *"}]
    assert inputs("crcr-nightly.yml") == {
        "sha": (None,),
        "test_categories": ("all", "all", "cpu", "inductor", "sgpu", "mgpu", "build-only"),
        "run_scope": ("all", "all", "cpu", "cuda", "cpu-build-only", "cuda-build-only"),
        "no_cache": ("false",),
        "forward_to_hud": ("true",),
    }
    assert list(WORKFLOWS["crcr-nightly-rocm.yml"]["on"]) == ["workflow_dispatch"]
    assert inputs("crcr-nightly-rocm.yml") == {
        "sha": (None,),
        "test_tier": ("critical", "sanity", "critical", "delta", "build-only"),
        "test_categories": ("all", "all", "inductor", "sgpu", "mgpu"),
        "no_cache": ("true",),
    }
    assert JOBS["crcr-nightly.yml:nightly"]["with"]["runner"] == "linux.rhel96"
    assert JOBS["crcr-nightly.yml:cpu-lane"]["with"]["runner"] == "linux.rhel96-cpu"
    assert JOBS["crcr-nightly-rocm.yml:nightly"]["with"]["runner"] == "linux.rhel96-rocm"
    hours = {"_nightly.yml:determine-tests": 10}
    hours |= {f"_nightly.yml:{category}-tests": 24 for category in ("cpu", "inductor", "sgpu", "mgpu")}
    assert {name: int(JOBS[name]["timeout-minutes"]) / 60 for name in hours} == hours
