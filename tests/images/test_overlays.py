"""An overlay installs exactly what a compile does, or is declined."""

import json
import random
import shutil
import sys

import pytest

from lab import case_file, failed_ids, outcomes
from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.host import HostEngine
from torchrepro.model.progress import Progress
from torchrepro.upstream.buildinputs import BuildInputs, repackaged
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.state import Home

FOLDERS = ["torch", "torch/nn", "torch/a", "torch/a/b", "torch/loose", "torch/v1.0", "test", "docs"]
NAMES = ["__init__.py", "__init__.py", "one.py", "two.py", "one.py", "data.json", "README.md", "one.pyi"]
SEED_FILES = ["torch/a/__init__.py", "torch/a/one.py", "torch/a/b/two.py", "torch/loose/one.py", "torch/nn/README.md"]


def change_at_random(rng, root):
    new = root / rng.choice(FOLDERS) / rng.choice(NAMES)
    ours = sorted(path for folder in FOLDERS for name in set(NAMES) if (path := root / folder / name).is_file())
    old = rng.choice([path for path in ours if path != root / "torch/__init__.py"])
    action = rng.choice(["write", "write", "edit", "edit", "package", "move", "delete", "delete all", "mode", "link"])
    if action in ("write", "package", "move", "link"):
        new.parent.mkdir(parents=True, exist_ok=True)
    if action == "package":
        new = new.with_name(f"package{rng.randrange(3)}") / "one.py"
        new.parent.mkdir(exist_ok=True)
        new.with_name("__init__.py").touch()
    if action in ("write", "package", "edit"):
        (old if action == "edit" else new).write_text(f"# {rng.random()}\n")
    elif action == "move" and not new.exists():
        old.rename(new)
    elif action == "delete":
        old.unlink()
    elif action == "delete all":
        shutil.rmtree(root / "torch/a", ignore_errors=True)
    elif action == "mode":
        old.chmod(0o755)
    elif action == "link" and not new.is_symlink() and not new.exists():
        new.symlink_to("../" * (len(new.relative_to(root).parts) - 1) + "version.txt")


def state(root, with_modes):
    """Folders count, since Python imports an empty one."""
    paths = (path for path in root.rglob("*") if not {".git", "version.py"} & set(path.parts[len(root.parts) :]))
    return {
        path.relative_to(root).as_posix(): path.is_file() and (path.read_bytes(), with_modes and path.lstat().st_mode)
        for path in paths
    }


def test_random_python_changes(builder, upstream, tmp_path):
    def compile_to(folder, sha):
        builder.build(sha)
        shutil.copytree(
            builder.machine.path / "kept/source",
            folder / "checkout",
            symlinks=True,
            ignore=shutil.ignore_patterns(".git"),
        )
        for name, content in builder.wheel().items():
            if name.startswith("torch/"):
                (folder / "site" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "site" / name).write_bytes(content)
        return folder

    def lay_over(image, folder, changes):
        shutil.copytree(image, folder, symlinks=True)
        for path, content in changes.items():
            if content is not None:
                (folder / "files" / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / "files" / path).write_bytes(content)
        (folder / "deleted.json").write_text(json.dumps([path for path, new in changes.items() if new is None]))
        python = ["env", f"PYTHONPATH={folder / 'site'}", sys.executable, "-B"]
        builder.machine.call(*python, SCRIPTS / "overlay.py", folder, folder / "checkout")
        return folder

    upstream.commit(dict.fromkeys([*SEED_FILES, "test/one.py"], "# First.\n"))
    (upstream.path / "test/one.py").chmod(0o755)
    (upstream.path / "torch/alias.py").symlink_to("nn/one.py")
    (upstream.path / "torch/nn/one.py").write_text("# Linked.\n")
    base = upstream.commit()
    mirror = Mirror(str(upstream.path), Home(tmp_path / "state", tmp_path / "cache"), Progress())
    inputs, images, laid = BuildInputs(mirror, frozenset()), {base: compile_to(tmp_path / base, base)}, 0
    for seed in range(40):
        rng = random.Random(seed)
        upstream.git("reset", "--quiet", "--hard", base)
        for _ in range(rng.randint(1, 3)):
            change_at_random(rng, upstream.path)
        sha = mirror.resolve(upstream.commit())
        if inputs.among(mirror.diff(base, sha), base, sha):
            continue
        laid += 1
        images[sha] = compile_to(tmp_path / sha, sha)
        for old, new in ((base, sha), (sha, base)):  # Bisect also lays older Python over a newer image.
            made = lay_over(images[old], tmp_path / f"{old}-{new}", mirror.contents(mirror.diff(old, new)))
            assert state(made / "site", False) == state(images[new] / "site", False), seed
            assert state(made / "checkout", True) == state(images[new] / "checkout", True), seed
    assert 10 <= laid <= 30


@pytest.mark.parametrize(
    ("added", "declined"),
    [
        (["new/__init__.py", "new/impl.py"], []),
        (["new/impl.py"], ["new/impl.py"]),
        (["generated/__init__.py"], ["generated/__init__.py"]),
        (["loose/__init__.py", "loose/two.py"], ["loose/__init__.py"]),
        (["examples/__init__.py", "examples/a.py"], ["examples/__init__.py", "examples/a.py"]),
    ],
)
def test_files_that_change_what_is_packaged_as_they_come_or_go(added, declined):
    old = {"torch/__init__.py", "torch/loose/one.py"}
    new = old | {f"torch/{name}" for name in added}
    assert repackaged(old, new) == repackaged(new, old) == {f"torch/{name}" for name in declined}


@pytest.mark.slow
def test_a_module_in_a_folder_that_is_no_package_is_red_with_reuse_too(new_machine, upstream):
    machine, on_host = new_machine(upstream.path), ("--engine=host", "--sha")
    machine.run("build", *on_host, upstream.commit())
    uses_it = case_file("def test_it(self): import torch.newpkg.impl")
    sha = upstream.commit({"torch/newpkg/impl.py": "", "test/test_new.py": uses_it})
    assert "compile" in outcomes(machine.inspect("build", "--reuse", *on_host, sha))
    assert failed_ids(machine.test(sha, "--engine=host", "-i", "test_new", code=1)) == ["test/test_new.py::T::test_it"]


@pytest.mark.slow
def test_an_inexact_overlay_of_an_earlier_release_is_passed_over(new_machine, upstream):
    machine = new_machine(upstream.path)
    old = upstream.commit()
    image = machine.inspect("build", "--engine=host", "--sha", old)["image"]
    engine = HostEngine(machine.home / "cache/host", None)
    for change, code in (({"torch/extra.py": ""}, 0), ({"torch/newpkg/impl.py": ""}, 2)):
        sha, stored = upstream.commit(change), engine._stored(image["id"])
        stored.labels |= {"torchrepro.commit": sha, "torchrepro.recipe": f"reuse-{old}"}
        engine._store(stored, image["ref"].replace(old, sha))
        done = machine.run("test", "--category=cpu", "--engine=host", "--sha", sha, "-i", "test_torch", code=code)
    assert "is not exact" in done.stderr


@pytest.mark.parametrize(("environment", "compiles"), [("linux-rocm", True), ("linux-cuda", False)])
@pytest.mark.slow
def test_python_that_hipify_rewrites_is_compiled_on_rocm_only(new_machine, upstream, environment, compiles):
    machine, on_host = new_machine(upstream.path), ("--engine=host", "--sha")
    machine.configure(build={"env": {"BUILD_ENVIRONMENT": environment}})
    old = upstream.commit()
    machine.run("build", *on_host, old)
    sha = upstream.commit({"torch/_inductor/codegen.py": ("Device", "Stream")})
    assert ("compile" in outcomes(machine.inspect("build", "--reuse", *on_host, sha))) == compiles
    record = machine.test(old, "--engine=host", "--src", upstream.path, "-i", "test_torch", code=2 * compiles)
    assert ("need a compile" in record["reason"]) == compiles
