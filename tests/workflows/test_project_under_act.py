"""The manual's caller of _project.yml. Each night has a new runner, and a folder stands in for GitHub's cache."""

import re
import shutil

import yaml

from github_server import REPOSITORY, TOKEN, serve_github
from knobs import other_python, python, write_upstream
from lab import ROOT, failed_ids, serve_folder
from nightly_index import NightlyIndex, cut_nightly
from projects import FILES, case, offline, own

STAND_INS = {
    "checkout": (
        ["repository", "path", "fetch-depth"],
        """
        if [ -n "$REPOSITORY" ]; then mkdir "$PATH_" && ln -s "$SCRIPTS" "$PATH_/scripts"
        else git clone --quiet $([ "$FETCH_DEPTH" = 0 ] || echo --depth=1) "file://$CALLER" "$PATH_"; fi
        """,
    ),
    "cache/restore": (
        ["restore-keys"],
        'newest=$(ls -t "$CACHES/$RESTORE_KEYS"* | head -1) || exit 0; tar -xf "$newest"',
    ),
    "cache/save": (
        ["key", "path"],
        'set -o noclobber; printf %s "$PATH_" | tar --ignore-failed-read -cT - >"$CACHES/$KEY"',
    ),
}


def stand_in_options(folder):
    workflow = (ROOT / ".github/workflows/_project.yml").read_text()
    for action, (inputs, script) in STAND_INS.items():
        env = {name.upper().replace("-", "_").replace("PATH", "PATH_"): f"${{{{ inputs.{name} }}}}" for name in inputs}
        step = {"shell": "bash", "if": "always()", "working-directory": "${{ github.workspace }}"}
        runs = {"using": "composite", "steps": [step | {"env": env, "run": script}]}
        (folder / action).mkdir(parents=True)
        (folder / action / "action.yml").write_text(
            yaml.safe_dump({"name": action, "inputs": {name: {} for name in inputs}, "runs": runs})
        )
    pins = set(re.findall(r"actions/(checkout|cache)\S*@(\w+)", workflow))
    return ["--no-skip-checkout", *(f"--local-repository=actions/{name}@{pin}={folder / name}" for name, pin in pins)]


def caller():
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/your-project.md").read_text(), re.DOTALL)
    text = text.replace("OWNER/torchrepro/", "./").replace("@REF", "") + "    with: {config_dir: ci}\n"
    assert len(text.splitlines()) <= 10
    return text


def test_a_red_night_after_a_green_one_files_an_issue_for_each_sides_culprit(actions, machine, sample, wheels):
    upstream, index = write_upstream(sample, machine.path / "upstream"), NightlyIndex(machine.path / "index")
    project, caches = actions.repository, machine.path / "caches"
    caches.mkdir()
    cut_nightly(upstream, "2026-09-01")
    index.publish_nights(upstream)
    machine.own_store()  # For `gc`.
    machine.env |= offline(wheels) | {"PIP_NO_INDEX": "0", "PIP_RETRIES": "0"}
    machine.env |= {"CALLER": str(project.path), "CACHES": str(caches), "SCRIPTS": str(ROOT / "scripts")}
    actions.variables = {"TORCHREPRO_REPOSITORY": "team/torchrepro"}  # act's jobs do not know their workflow's.
    actions.secrets["GITHUB_TOKEN"], actions.name = TOKEN, REPOSITORY

    with serve_folder(index.folder) as url, serve_github() as github:
        machine.env = {name: value for name, value in machine.env.items() if "INDEX_URL" not in name}
        machine.env["PIP_INDEX_URL"] = url
        platform = {"extends": "sample", "engine": "host", "gpu": None}
        platform |= {"upstream": str(upstream.path), "wheel": {"index": url}}
        files = {"ci/platforms/cpu-wheel.yml": yaml.safe_dump(platform), ".github/workflows/pytorch.yml": caller()}
        project.commit(FILES | files)
        actions.options += stand_in_options(machine.path / "actions")
        actions.options += [f"--env=GITHUB_{name}_URL={github.url}" for name in ("API", "SERVER")]
        actions.run("pytorch.yml", event="schedule")
        assert github.issues == []

        shutil.rmtree(machine.path / "act")  # The runner, with its state and its images.
        theirs, _ = upstream.commit(python("a"), "Turn a knob"), upstream.commit(other_python())
        cut_nightly(upstream, "2026-09-02")
        index.publish_nights(upstream, missing=["2026-09-01"])
        ours, tonight = project.commit(own("ours"), "Break it"), project.commit(own("other"))
        run = actions.run("pytorch.yml", event="schedule", code=1)

    green, red = actions.records("cpu")
    assert (green["counts"]["passed"], failed_ids(red)) == (3, [case("ours"), case("theirs")])
    issues = {issue["title"]: issue["body"] for issue in github.issues}
    assert len(issues) == len(github.issues) == 2
    assert "test_ours" in issues[f"Tests fail since {ours[:12]} in your project: Break it"]
    assert "test_theirs" in issues[f"Tests fail since {theirs[:12]} in PyTorch: Turn a knob"]
    assert f"{github.url}/{REPOSITORY}.git#{tonight}" in red["reproduce"]
    (summary,) = run.summaries.values()
    assert ours[:12] in summary and theirs[:12] in summary
