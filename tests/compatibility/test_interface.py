"""All that a release offers is still there. Each list is read from the release itself."""

import json
import re
from pathlib import Path

import yaml
from packaging.version import Version

from lab import INVOKE, NOX, ROOT, TORCHREPRO
from records import write_run


def test_the_version_has_moved_and_heads_the_changelog(release, machine):
    then, now = (
        machine.call(*program, "--version").stdout.split()[1] for program in ([release.torchrepro], TORCHREPRO)
    )
    assert Version(then) < Version(now)
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == now


def test_every_command_takes_its_released_options(release, machine):
    def commands(*program):
        return re.findall(r"^  ([a-z-]+)  ", machine.call(*program, "--help").stdout, re.MULTILINE)

    def arguments(*asking_for_help):
        """Each flag, with whether it takes a value, and each positional."""
        text = machine.call(*asking_for_help).stdout
        forms = [line.split(", ") for line in re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)]
        flags = {(name.split()[0], " " in names[-1]) for names in forms for name in names}
        return flags | set(re.findall(r"^  ([A-Z]+)\b", text, re.MULTILINE))

    released = {name: arguments(release.torchrepro, name, "--help") for name in commands(release.torchrepro)}
    assert {"RUN", ("--good", True), ("--fresh", False), ("-q", False)} <= released["bisect"]
    lost = {name: options - arguments(*TORCHREPRO, name, "--help-all") for name, options in released.items()}
    assert {name: options for name, options in lost.items() if options} == {}


def test_every_session_and_task_exists(release, machine):
    # Without its source on their path, the release's files would set up an environment of their own.
    module = ("env", f"PYTHONPATH={release.tree / 'src'}", release.python, "-m")
    sessions = re.findall(r"^- (\S+)", machine.call(*module, "nox", "--list", cwd=release.tree).stdout, re.MULTILINE)
    assert {"tests-sgpu", "build-windows-py312-cu130", "lint"} <= set(sessions)
    sessions = [re.sub(r"(windows-wheel-py\d+)-cu\d+", r"\1", name) for name in sessions]  # As the changelog says.
    machine.call(*NOX, "--list", "-s", *sessions)  # It refuses a name that it does not know.

    def tasks(*invoke, cwd):
        return {task["name"] for task in machine.call(*invoke, "--list", "--list-format=json", cwd=cwd).json["tasks"]}

    assert {"bisect"} < tasks(*module, "invoke", cwd=release.tree) <= tasks(*INVOKE, cwd=ROOT)


def test_every_workflow_takes_its_released_triggers_inputs_and_secrets(release):
    def offered(tree):
        for path in tree.glob(".github/workflows/*.yml"):
            for trigger, settings in yaml.load(path.read_text(), yaml.BaseLoader)["on"].items():
                yield path.name, trigger
                for kind in ("inputs", "secrets", "outputs") if isinstance(settings, dict) else ():
                    yield from ((path.name, trigger, kind, name) for name in settings.get(kind, ()))

    released = set(offered(release.tree))
    assert ("_nightly.yml", "workflow_call", "inputs", "platform") in released
    assert released - set(offered(ROOT)) == set()


def offline(machine):
    return ["--dry-run", "--sha", "a" * 40, "--registry=none", "--upstream", machine.upstream]


def test_every_config_key_is_accepted(release, machine):
    files = machine.call(release.python, Path(__file__).with_name("every_config_key.py")).json
    run = write_run(machine.home / "runs", {"a": "failed"}).record.id
    (machine.config / "suites").mkdir()
    (machine.config / "suites/every").touch()  # For the key config_files.
    result = {"source_repo": "partner/backend", "status": "completed", "conclusion": "success"}
    (machine.path / "event.json").write_text(json.dumps({"client_payload": result}))
    machine.env |= {"TORCHREPRO_CONFIG_DIR": str(machine.config), "GITHUB_EVENT_PATH": str(machine.path / "event.json")}
    readers = {
        "suites/every.yml": ["nightly", "--platform=sample", "--suite=every", *offline(machine)],
        "platforms/every.yml": ["matrix", "--platform=every", *offline(machine)],
        "services.yml": ["receive"],
        "known_failures.yml": ["triage", run, "--upstream", machine.upstream],
    }
    for name, command in readers.items():
        # The refusal shows that this command reads this file.
        (machine.config / name).write_text(json.dumps(files[name] | {"no-such-key": []}))
        assert "no-such-key" in machine.call(*TORCHREPRO, *command, code=None).stderr
        (machine.config / name).write_text(json.dumps(files[name]))
        machine.call(*TORCHREPRO, *command)


def test_a_copy_of_the_released_config_folder_loads(release, machine):
    machine.program("git", "exit 127")  # The suites name repositories on GitHub.
    options = ["--config-dir", release.tree / "config", *offline(machine)]
    for path in release.tree.glob("config/platforms/[!_]*.yml"):
        machine.call(*TORCHREPRO, "matrix", "--platform", path.stem, *options)
    for path in release.tree.glob("config/suites/[!_]*.yml"):
        machine.call(*TORCHREPRO, "select", "--platform=rocm-wheel", "--suite", path.stem, *options)
