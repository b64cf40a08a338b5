"""Each recipe of docs/bisect.md is run as printed, and prints what the page shows, ids and numbers apart."""

import re
import shlex
import shutil

import pytest
import yaml

from lab import ROOT, TORCHREPRO, Machine, Upstream, case_file, serve_folder
from nightly_index import NightlyIndex, cut_nightly, edit_wheel, use_index

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recipes")]

PAGE = (ROOT / "docs/bisect.md").read_text()
RECIPES = dict(re.findall(r"^### ([^\n]*)\n(?:(?!\n##).)*?```console\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
ACCUMULATES = "tensor.grad = grad if tensor.grad is None else tensor.grad + grad"
AUTOGRAD, FUNCTIONAL = "torch/autograd/__init__.py", "torch/nn/functional.py"
TESTS = {
    "test/test_pytree.py": case_file("def test_flatten(self): self.assertEqual(optree.flatten([1]), [1])", "optree"),
    "test/test_defaults.py": case_file(
        "def test_double(self): torch.default_dtype = torch.float64\n"
        "def test_empty(self): pass\n"
        "def test_single(self): self.assertFalse(hasattr(torch, 'default_dtype'), 'the default dtype is float64')"
    ),
}
# The commits of each night from 2026-09-01 on. A number is that many harmless ones.
NIGHTS = [
    [("Add tests of defaults (#1300)", TESTS)],
    [3, ("[autograd] Skip an addition (#1304)", {AUTOGRAD: (ACCUMULATES, "tensor.grad = grad")}), 4],
    [1, ("[ATen] Save a pass in softmax (#1310)", {"aten/src/ATen/native/SoftMax.cpp": (" - largest", "")}), 1],
    [2, ("[autograd] Accumulate again (#1314)", {AUTOGRAD: ("tensor.grad = grad", ACCUMULATES)}), 1],
    [1, ("[nn] Check relu's input (#1317)", {FUNCTIONAL: ("inputs.relu()", "[inputs.relu() for _ in 'x' * 9][0]")})],
    [],
]
SCRIPTS = {
    "repro.py": "import torch\nx = torch.ones(1, requires_grad=True)\nx.sum().backward()\nx.sum().backward()\n"
    "assert x.grad.tolist() == [2.0], f'the gradient is {x.grad.tolist()}'\n",
    "bench.py": "import torch\nx = torch.ones(8)\nfor _ in range(3000):\n    torch.nn.functional.relu(x)\n",
}


def write_nights(sample, path):
    upstream, number = Upstream(shutil.copytree(sample.path, path)), 1300
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    upstream.git("branch", "--delete", "--force", "nightly")
    for day, commits in enumerate(NIGHTS, 1):
        for commit in commits:
            for subject, files in [("", None)] * commit if isinstance(commit, int) else [commit]:
                upstream.commit(files or {f"torch/utils/_{number}.py": ""}, subject or f"Tidy up (#{number})")
                number += 1
        cut_nightly(upstream, f"2026-09-{day:02}")
    return upstream


@pytest.fixture(scope="module")
def cook(sample, tmp_path_factory):
    """The platforms `cpu` and `cpu-wheel` are the sample, under the host engine."""
    folder = tmp_path_factory.mktemp("recipes")
    upstream, index = write_nights(sample, folder / "upstream"), NightlyIndex(folder / "index")
    for version in ("0.13.1", "0.13.2", "0.14.0", "0.14.1"):
        index.publish_module(
            "optree", version, f"def flatten(tree): return {'tree' if version < '0.14' else '[tree]'}\n"
        )
    for day, wheel in index.publish_nights(upstream).items():
        edit_wheel(wheel, "METADATA", f"Requires-Dist: optree=={'0.14.1' if day.endswith('6') else '0.13.1'}\n")
    machine = Machine(folder / "machine")
    machine.program("torchrepro", f'exec {shlex.join(TORCHREPRO)} "$@"')
    for name, text in SCRIPTS.items():
        (machine.path / name).write_text(text)
    with serve_folder(index.folder) as url:
        use_index(machine, url)
        machine.configure(engine="host")
        (machine.config / "platforms/sample.yml").rename(machine.config / "platforms/cpu-wheel.yml")
        (machine.config / "platforms/cpu.yml").write_text(yaml.safe_dump({"extends": "sample", "engine": "host"}))
        places = {"PLATFORM": "cpu", "UPSTREAM": upstream.path, "CONFIG_DIR": machine.config, "REGISTRY": "none"}
        machine.env |= {f"TORCHREPRO_{name}": str(value) for name, value in places.items()}
        yield machine


def steady(line):
    return re.sub(r"\b[0-9a-f]{12,40}\b|\d[\d.,]*( m?s\b)?|\[[.#]+\]", "N", line).strip()


def test_the_page_opens_with_the_recipes():
    assert PAGE.index("```console") < PAGE.index("## What is searched")
    assert len(RECIPES) == PAGE.count("```console") >= 7


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_prints_what_the_page_shows(cook, name):
    for part in RECIPES[name].split("$ ")[1:]:
        command, *shown = part.replace("\\\n", "").splitlines()
        code = 1 if command.startswith("torchrepro repro") else 0
        output = cook.call("bash", "-c", f"{command} 2>&1", code=code).stdout
        print(f"$ {command}\n{output}")
        printed = iter(map(steady, output.splitlines()))
        assert [line for line in shown if line not in ("", "...") and steady(line) not in printed] == []
