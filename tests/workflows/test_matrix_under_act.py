"""The matrix pipeline, on the host engine, with a folder standing in for GitHub's artifacts."""

import re

from lab import ROOT

DOWNLOAD = """
name: Stand-in for download-artifact
inputs: {name: {}, pattern: {}, path: {required: true}}
runs:
  using: composite
  steps:
    - shell: bash
      env: {NAMES: "${{ inputs.name || inputs.pattern }}", TARGET: "${{ inputs.path }}"}
      run: mkdir -p "$TARGET" && cp -r "$ARTIFACTS"/$NAMES "$TARGET"
"""


def test_one_wheel_reaches_each_shard_and_the_cell_has_one_row_on_the_hud(actions, machine, sample):
    cells = {"a": {"categories": {"inductor": {"shards": 2, "critical": ["test_nn", "test_torch"]}}}, "b": {}}
    matrix = {"builds": {"x": {}, "unneeded": {}}, "tests": cells}
    machine.configure(engine="host", runner=["linux.rhel96"], default_categories=["inductor"], matrix=matrix)
    (stub := machine.path / "download").mkdir()
    (stub / "action.yml").write_text(DOWNLOAD)
    action = re.search(r"actions/download-artifact@\w+", (ROOT / ".github/workflows/_matrix.yml").read_text())[0]
    actions.options += [f"--local-repository={action}={stub}"]
    actions.give_each_job_its_own_state()
    assert actions.run("windows-nightly.yml").jobs == {}

    actions.variables["TORCHREPRO_WINDOWS_PLATFORM"] = "sample"
    actions.run("windows-nightly.yml", sha=sample.nights[-2], cells="x-a")
    jobs = ["build", "test (inductor, a)"]
    assert sorted(actions.hud) == [(f"linux-sample-x / {job}", "success") for job in jobs]
    shards = actions.records("inductor")
    assert sorted(shard["shard"] for shard in shards) == [[1, 2], [2, 2]]
    assert {shard["image"]["wheel"] for shard in shards} == {path.name for path in actions.artifacts.rglob("*.whl")}
