"""How a check's endings are told from the engine's own, under each engine."""

import json
import sys
from pathlib import Path

import pytest

# Each check runs once on the image of a commit, as a bisection would run it.
DRIVER = """
import json, sys
from pathlib import Path
from msgspec.structs import replace
from torchrepro.bisect.questions import choose
from torchrepro.cli.invocation import Invocation
from torchrepro.cli.parser import parse_command
from torchrepro.images.under_test import image_under_test
from torchrepro.probe.probe import Check, Probe
from torchrepro.probe.runner import ProbeRunner
from torchrepro.probe.trials import Target
from torchrepro.model.plan import Plan
from torchrepro.options.runs import BisectOptions, CaseOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.testing.start import start_record
from torchrepro.util.errors import InfraError
from torchrepro.workspace.context import Context

sha, *common = sys.argv[1:]
for words in json.load(sys.stdin):
    arguments = parse_command(["bisect", "--json", "--bad", sha, *common, *words], Path.cwd())[1]
    with Invocation(arguments, Path.cwd()) as call:
        context = Context.start(call.workspace, WorkspaceOptions.of({**arguments, "sha": sha}))
        (question,) = choose(context, None, None, CaseOptions(), BisectOptions.of(arguments))[1]
        image = image_under_test(context)
        recorder = start_record(context, "bisect", Plan(()), image, purpose="bisect")
        recorder.pin(question.inputs)
        step = replace(question.target.step, image=image.runnable)
        try:
            target = Target("check", replace(step, workdir="/nowhere") if "--fresh" in words else step)
            (trial,) = ProbeRunner(recorder).run(Probe(Check(target, "command"))).trials
            print(json.dumps([trial.result, trial.signature, trial.message]))
        except (InfraError, OSError) as error:
            print(json.dumps(["error", "", str(error)]))
"""
SIBLINGS = "import torch, helper; print(torch.__file__, open('test/test_nn.py').name); raise SystemExit(255)"
CHECKS = [
    (["--command", r'python -u -c "import torch; print(\"a\")"'], "passed", "", "a"),
    (["--command", "sh -c 'echo Error: no GPU >&2; exit 125'"], "absent", "", "Error: no GPU"),
    (["--command", "sh -c 'echo Error: mine >&2; exit 126'"], "failed", "exit 126 | Error: mine", "Exit code 126."),
    (["--command", "python own.py", "--file=own.py", "--file=helper.py"], "failed", "exit 255", "site-packages"),
    (["--command", "python own.py"], "absent", "cannot start", "can't open file"),
    (["--command", "nowhere"], "absent", "cannot start", "nowhere"),
    (["--script", "data"], "absent", "cannot start", "Permission denied"),
    (["--script", "dos"], "absent", "cannot start", "bad interpreter"),
    (["--script", "abort.py"], "failed", "SIGABRT", "so far"),
    (["--command", "env PATH=/bin:/usr/bin printenv PATH"], "passed", "", "/bin:/usr/bin"),
    (["--command", "sh -c 'echo x.py ${PYTHONSAFEPATH-unset}'"], "passed", "", "unset"),
    (["--command", "sh -c 'echo x.py; python -c \"import torch.nn\"'"], "passed", "", "x.py"),
    (["--script", "crash", "--env", "MY_TOKEN=abcdefg"], "failed", "SIGSEGV", "is ***\nEnded by SIGSEGV."),
    (["--command", "true", "--fresh"], "error", "", "nowhere"),
]
# A host may lend its own pytest, which must import the step's torch. The sample's image has none.
PYTEST = ["--command", "pytest -q test_own.py", "--file=test_own.py"]
ONLY_IN = {
    "host": [(PYTEST, "passed", "", "1 passed")] if Path(sys.base_prefix, "bin/pytest").exists() else [],
    "podman": [(PYTEST, "absent", "cannot start", "pytest")],
}


@pytest.mark.parametrize("engine", ["podman", "host"])
def test_a_check_owns_its_exit_code_once_it_has_started(podman, machine, sample, engine):
    files = {"own.py": SIBLINGS, "helper.py": "", "data": "x", "crash": "#!/bin/sh\necho is $MY_TOKEN; kill -SEGV $$"}
    files |= {"dos": "#!/bin/sh\r\ntrue\r\n", "abort.py": "import os; print('so far'); os.abort()"}
    files["test_own.py"] = "def test_it(): import torch.nn"
    for name, text in files.items():
        (machine.path / name).write_text(text)
    sha = sample.nights[-2]
    if engine == "host":
        machine.run("build", "--engine=host", "--sha", sha)
    expected = CHECKS + ONLY_IN[engine]
    checks = json.dumps([words for words, *_ in expected]).encode()
    done = machine.call(sys.executable, "-c", DRIVER, sha, *machine.options, "--engine", engine, input=checks)
    trials = map(json.loads, done.stdout.splitlines())
    for (words, result, signature, message), trial in zip(expected, trials, strict=True):
        assert (trial[0], trial[1][: len(signature)], message in trial[2]) == (result, signature, True), (words, trial)
