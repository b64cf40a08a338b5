"""Each `console` block of the manual is run at a terminal, and prints what the page shows, ids and numbers apart.

A page's blocks run in order on a new machine, as for a reader who has only that page. The recipes of regression.md need
a longer history than the sample's, so they run on one that is written here. In a block, `...` stands for any lines.
"""

import re
import shlex
import shutil

import pytest
import yaml

from lab import PAGES, ROOT, Machine, Upstream, case_file, serve_folder
from nightly_index import NightlyIndex, cut_nightly, edit_wheel, use_index
from screen import left_on_the_screen, sent_to_a_terminal

pytestmark = pytest.mark.slow


def consoles(text):
    return re.findall(r"^```console\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


TEXTS = {page.name: page.read_text() for page in PAGES}
TEXTS["regression.md"], _RECIPES = TEXTS["regression.md"].split("\n## Recipes\n")
WALKS = {name: text for name, text in TEXTS.items() if consoles(text)}
RECIPES = {part.partition("\n")[0]: consoles(part) for part in _RECIPES.split("\n### ") if consoles(part)}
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
    upstream.commit({"aten/src/ATen/native/SoftMax.cpp": ("/= total", "/= sum")}, "[ATen] Rename a sum (#1319)")
    upstream.commit({"torch/utils/_1320.py": ""}, "Tidy up (#1320)")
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
    (machine.path / "scripts").symlink_to(ROOT / "scripts")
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
    """Remove what chance and the machine decide: ids, numbers, units, and whether the flaky test flaked."""
    line = re.sub(r", \d+ flaky", "", line)
    line = re.sub(r"\d{8}-\d{6}-\w{8}|\b[0-9a-f]{12,40}\b|\d[\d.,]*( (m?s|[KMG]?i?B)\b)?", "N", line)
    return " ".join(line.replace("N compiles", "N compile").split())


def follow(machine, blocks):
    """Type each command. One that is shown to find a failing test must exit 1, and any other 0."""
    for part in re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)[1:]:
        command, *shown = part.replace("/tmp/sample", str(machine.path / "sample")).splitlines()
        words = shlex.split(command)
        if words[0] == "export":
            machine.env |= dict(word.split("=", 1) for word in words[1:])
            continue
        assert "gc" not in words or "--dry-run" in words, "It would remove the developer's images."
        is_red = any(line.startswith(("FAILURE", "reproduced:", "order-dependent:")) for line in shown)
        screen = left_on_the_screen(sent_to_a_terminal(machine, words, columns=120, code=int(is_red)))
        print(f"$ {command}", *screen, sep="\n")
        printed = iter(map(steady, screen))
        assert [line for line in shown if line not in ("", "...") and steady(line) not in printed] == []


@pytest.mark.parametrize("name", WALKS)
def test_a_reader_with_one_page_sees_what_it_shows(podman, new_machine, name):
    machine = new_machine()
    (machine.path / "scripts").symlink_to(ROOT / "scripts")
    for path, content in re.findall(r"```yaml\n# (mine/\S+)\n(.*?)```", WALKS[name], re.DOTALL):
        (machine.path / path).parent.mkdir(parents=True, exist_ok=True)
        (machine.path / path).write_text(content)
    follow(machine, consoles(WALKS[name]))
    if name == "extending.md":  # Its platform and its suite took effect, and needed no other file.
        record = machine.records()[-1]
        assert [step["test"] for step in record["steps"]] == ["test_torch", "test_ops"]
        assert (record["platform"], record["steps"][0]["env"]["PYTHONHASHSEED"]) == ("strict", "0")


@pytest.mark.xdist_group("recipes")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_prints_what_the_page_shows(cook, name):
    follow(cook, RECIPES[name])
