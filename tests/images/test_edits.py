"""An edit of --src is either in what is tested, or the command says no."""

import pytest

from lab import Upstream, failed_ids
from torchrepro.upstream.edits import ImageSources, find_edits
from torchrepro.util.cache import file_sha256


@pytest.fixture
def mine(upstream, tmp_path):
    upstream.commit({"third_party/vendored.h": "int one;\n"})
    upstream.git("clone", "--quiet", ".", tmp_path / "mine")
    return Upstream(tmp_path / "mine")


@pytest.mark.parametrize("engine", ["host", "podman"])
def test_a_native_edit_is_compiled_or_refused_or_left_out_when_asked(
    podman, new_machine, upstream, mine, sample, engine
):
    machine, sha = new_machine(upstream.path), mine.git("rev-parse", "HEAD")
    (broken,) = (test for test in sample.culprits if "softmax" in test)
    mine.git("cherry-pick", "--no-commit", sample.culprits[broken])
    plain = ("--engine", engine, "-i", "test_nn")
    edited = (*plain, "--src", mine.path)

    compiled = machine.test(sha, *edited, "--build", code=1)
    assert (failed_ids(compiled), compiled["sha"]) == ([broken], sha)
    assert [path.rpartition("/")[2] for path in compiled["edited"]] == ["SoftMax.cpp"]
    assert "--native-edits compile" in compiled["reproduce"]
    assert "SoftMax.cpp" in machine.test(sha, *edited, code=2)["reason"]
    assert "were not applied" in str(machine.test(sha, *edited, "--native-edits=skip")["notes"])
    assert machine.test(sha, *plain, "--build")["edited"] == []  # The commit's own image is as it was.
    later = upstream.commit({"aten/src/ATen/native/New.cpp": "int unused;\n"})
    assert machine.test(later, *plain, "--build")["counts"]["failed"] == 0  # And so is the build tree.


@pytest.mark.slow
def test_repro_and_shell_follow_the_same_rule(new_machine, upstream, sample, tmp_path):
    machine, sha = new_machine(upstream.path), sample.nights[-1]
    machine.test(sha, "--engine=host", "--build", "-i", "test_nn", code=1)
    fix = ("--src", upstream.path)  # The night before.
    for command in ("repro", "shell"):
        assert "--native-edits compile" in machine.run(command, *fix, code=2).stderr
    assert "passes with your edits" in machine.run("repro", *fix, "--build").stdout
    machine.run("shell", *fix, "--build", input=b"repro; exit\n")

    (upstream.path / "aten/src/ATen/native/Broken.cpp").write_text("not C++\n")
    refused = machine.run("repro", *fix, "--build", code=2).stderr
    assert ("do not compile" in refused, "Broken.cpp" in refused.rpartition("do not compile")[2]) == (True, True)


def edits_of(mine, change, compiles):
    files = [name for name in mine.git("ls-files").splitlines() if not name.startswith("third_party/")]
    image = ImageSources(
        {name: file_sha256(mine.path / name) for name in files}, mine.git("rev-parse", "HEAD"), False, compiles
    )
    change(mine.path)
    edits = find_edits(mine.path, image)
    return list(edits.files), list(edits.native)


def move_a_submodule(root):
    git = Upstream(root).git
    git("update-index", "--add", "--cacheinfo", f"160000,{git('rev-parse', 'HEAD')},third_party/library")
    (root / "third_party/library").mkdir()


@pytest.mark.parametrize(
    ("change", "files", "native"),
    [
        (lambda root: (root / "third_party/vendored.h").write_text("int two;\n"), [], ["third_party/vendored.h"]),
        (lambda root: (root / "third_party/vendored.h").unlink(), [], ["third_party/vendored.h"]),
        (lambda root: (root / "third_party/vendored.h").touch(), [], []),
        (move_a_submodule, [], ["third_party/library"]),
        (lambda root: (root / "torch/alias.py").symlink_to("autograd.py"), [], ["torch/alias.py"]),
        (lambda root: (root / "test/test_nn.py").chmod(0o755), [], ["test/test_nn.py"]),
        (lambda root: (root / "notes.txt").touch(), [], []),
        (lambda root: (root / "conftest.py").touch(), ["conftest.py"], []),
    ],
)
def test_what_counts_as_an_edit(mine, change, files, native):
    assert edits_of(mine, change, compiles=False) == (files, native)


def test_a_compile_gets_every_file_and_no_submodule(mine):
    def change(root):
        move_a_submodule(root)
        for name in ("third_party/vendored.h", "new.cmake"):
            (root / name).write_text("new\n")

    files = ["new.cmake", "third_party/vendored.h"]
    assert edits_of(mine, change, compiles=True) == (files, ["new.cmake", "third_party/library", files[1]])
