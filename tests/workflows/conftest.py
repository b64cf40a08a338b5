"""Run the real workflows on this machine with act, on the sample platform."""

import json
import re
import shutil
from dataclasses import dataclass, field

import pytest
import yaml

from crcr_server import serve_crcr
from lab import ROOT, Upstream, lacking

LABELS = ("linux.rhel96", "linux.rhel96-cpu", "linux.rhel96-rocm", "ubuntu-latest", "ubuntu-24.04")
ACT = (
    *("act", "--json", "--action-offline-mode", "--no-cache-server", "--artifact-server-addr=127.0.0.1"),
    "--container-daemon-socket=-",
    *(f"--platform={label}=-self-hosted" for label in LABELS),
)
# Every job gets a new workspace. Calling this checkout's script from it saves a pinned environment for each.
# Jobs take turns on the runners. act gives a job no id, so its workspace has to make one.
NOX = f"""#!/bin/bash
job=$(pwd | cksum | cut -d' ' -f1)
[ -z "${{CHECK_RUN_ID+declared}}" ] || export CHECK_RUN_ID=$job
flock "$RUNNERS" sh -c 'grep -qsx $0 "$RUNNERS/jobs" || echo $0 >>"$RUNNERS/jobs"' "$job"
export TORCHREPRO_HOME="$RUNNERS/$(($(grep -nx "$job" "$RUNNERS/jobs" | cut -d: -f1) % RUNNER_COUNT))"
[ -n "$SECRET" ] || exec '{ROOT}/scripts/nox' "$@"
'{ROOT}/scripts/nox' "$@" || exit
# GitHub's runner drops an output that holds a secret.
sed -i "/$SECRET/d" "$GITHUB_OUTPUT"
"""
UPLOAD = """
name: Stand-in for upload-artifact
inputs: {name: {required: true}, path: {required: true}}
runs:
  using: composite
  steps:
    - shell: bash
      if: always()
      env: {NAME: "${{ inputs.name }}", PATHS: "${{ inputs.path }}"}
      # act has no strategy.job-index, so the shards of a category share a name.
      run: mkdir -p "$ARTIFACTS/$NAME" && xargs -d '\\n' cp -rt "$ARTIFACTS/$NAME" <<<"$PATHS"
"""


@dataclass
class WorkflowRun:
    code: int
    log: str = ""
    jobs: dict = field(default_factory=dict)  # By the name that GitHub would show, of those that ran.
    summaries: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)  # Of all steps.


class Actions:
    """A repository with our workflows, and its runner. `variables` are the repository's."""

    def __init__(self, machine, registry, crcr):
        self.machine, self.crcr, self.run_id = machine, crcr, 100
        self.options, self.name = [], "example/ci"
        self.checkout, self.stub, self.artifacts = (machine.path / name for name in ("checkout", "stub", "artifacts"))
        shutil.copytree(ROOT / ".github", self.checkout / ".github")
        for folder in (self.checkout / "scripts", self.stub, self.artifacts):
            folder.mkdir()
        (self.checkout / "scripts/nox").write_text(NOX)
        (self.checkout / "scripts/nox").chmod(0o755)
        (self.stub / "action.yml").write_text(UPLOAD)
        git = self.repository = Upstream(self.checkout)
        git.git("init", "--quiet", "--initial-branch=main")
        git.commit()
        machine.env |= crcr.env | {"ACT_DISABLE_VERSION_CHECK": "1", "ARTIFACTS": str(self.artifacts)}
        machine.env |= {"RUNNERS": str(machine.path / "runners"), "RUNNER_COUNT": "2"}
        (machine.path / "runners").mkdir()
        self.secrets = {"GITHUB_TOKEN": "unused"}  # Else act asks the gh command for the user's own.
        self.variables = {
            "TORCHREPRO_GC_OLDER_THAN": "3650d",  # The image store is the developer's.
            "TORCHREPRO_PLATFORM": "sample",
            "TORCHREPRO_ROCM_PLATFORM": "sample",
            "TORCHREPRO_REGISTRY": registry,
            "TORCHREPRO_UPSTREAM": machine.upstream,
            "TORCHREPRO_CONFIG_DIR": machine.config,
            "CRCR_CALLBACK_URL": crcr.env["CRCR_CALLBACK_URL"],
        }

    def give_each_job_its_own_state(self):
        self.machine.env["RUNNER_COUNT"] = "1000"

    def command(self, workflow, event="workflow_dispatch", payload=None, attempt=1, **inputs):
        self.run_id += attempt == 1
        event_file = self.machine.path / "event.json"
        event_file.write_text(json.dumps(payload or {"inputs": inputs}))
        text = (ROOT / ".github/workflows/_nightly.yml").read_text()
        return (
            *ACT,
            *self.options,
            event,
            f"--workflows=.github/workflows/{workflow}",
            f"--eventpath={event_file}",
            f"--action-cache-path={self.machine.path / 'act'}",
            f"--local-repository={re.search(r'actions/upload-artifact@[0-9a-f]+', text)[0]}={self.stub}",
            f"--env=GITHUB_RUN_ID={self.run_id}",
            f"--env=GITHUB_RUN_ATTEMPT={attempt}",
            f"--env=GITHUB_REPOSITORY={self.name}",
            *(f"--secret={name}={value}" for name, value in self.secrets.items()),
            *(f"--var={name}={value}" for name, value in self.variables.items()),
        )

    def keep_result(self, run, job):
        """For the next attempt. GitHub does not repeat a job that passed, and gives the others its outputs again."""
        path = self.checkout / ".github/workflows/_nightly.yml"
        workflow = yaml.safe_load(path.read_text().replace("\non:", "\n'on':"))
        kept = workflow["jobs"][job]
        kept["outputs"] = {name: run.outputs[name] for name in kept["outputs"]}
        kept["steps"] = [{"run": "true"}]
        path.write_text(yaml.safe_dump(workflow, sort_keys=False))

    def run(self, *arguments, code=0, **options):
        done = self.machine.call(*self.command(*arguments, **options), cwd=self.checkout, code=None)
        run = WorkflowRun(done.code)
        for line in done.output.splitlines():
            entry = json.loads(line) if line.startswith("{") else {"msg": line}
            job = entry.get("job", "").strip()
            run.log += f"[{job}] {entry['msg'].rstrip()}\n"
            if entry.get("jobResult") in ("success", "failure"):
                run.jobs[job] = entry["jobResult"]
            if entry.get("command") == "set-output":
                run.outputs[entry["name"]] = entry["arg"]
            if entry.get("command") == "summary":
                run.summaries[job] = run.summaries.get(job, "") + entry["content"]
        print(run.log)
        assert "This is a bug in torchrepro" not in run.log
        assert (run.code, self.crcr.refusals) == (code, [])
        return run

    def records(self, category):
        """As a person gets them: from the artifacts."""
        records = [json.loads(path.read_text()) for path in sorted(self.artifacts.glob("*/*/run.json"))]
        return [record for record in records if record["category"] == category]

    @property
    def hud(self):
        """The job and conclusion of each callback, in order."""
        return [(body["workflow"]["job_name"], body["workflow"]["conclusion"]) for _, body in self.crcr.requests]


@pytest.fixture
def actions(machine, quay):
    if not shutil.which("act"):
        lacking("act is not installed; .ci/prepare installs it")
    machine.env |= quay.env
    with serve_crcr() as crcr:
        yield Actions(machine, quay.own, crcr)
