"""Going on inside a submodule or a pin."""

from knobs import answers, knob, native, other_python, python
from projects import new_repository

_MAKE = """import os, zipfile
os.makedirs("dist")
with zipfile.ZipFile("dist/pinned-1-py3-none-any.whl", "w") as wheel:
    wheel.write("pinned.py")
    wheel.writestr("pinned-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: pinned\\nVersion: 1\\n")
    wheel.writestr("pinned-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
    wheel.writestr("pinned-1.dist-info/RECORD", "")
"""
OUTER = "aten/src/ATen/native/outer"  # The sample compiles all that is below native/.


def with_submodule(repository, path, address, commit, files=()):
    """Commit a submodule at this commit, without cloning it."""
    (repository.path / path).mkdir(parents=True, exist_ok=True)
    repository.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")
    return repository.commit({".gitmodules": f'[submodule "it"]\npath = {path}\nurl = {address}\n', **dict(files)})


def named(result):
    return result["verdict"], result["repository"], result["commits"]


def test_a_nested_submodule_is_searched_after_the_outer_answer_and_within_the_budget(host, tmp_path):
    inner, outer = (new_repository(tmp_path / name, {"notes.txt": ""}) for name in ("inner", "outer"))
    source = 'extern "C" int knob_a() { return 1; }\n'
    deep = [inner.commit(files) for files in ({"notes.txt": "1"}, {"a.cpp": source}, {"notes.txt": "2"})]
    old, moved = (with_submodule(outer, "inner", "../inner", commit) for commit in (inner.first, deep[-1]))
    new = outer.commit({"notes.txt": "1"})
    host.history()
    commits = [with_submodule(host.upstream, OUTER, outer.path, commit) for commit in (old, new)]
    commits.append(host.upstream.commit(other_python()))

    done = host.bisect(commits, knob("a"), "--max-compiles=0")
    (found,) = done.json["results"]
    assert answers(done, commits) == [("culprit", [1])] and found["inside"] is None
    assert f"{OUTER} moved from {old[:12]} to {new[:12]}. Searching in there takes compiles" in found["notes"][-1]

    done = host.bisect(commits, knob("a"))
    (found,) = done.json["results"]
    assert answers(done, commits) == [("culprit", [1])]
    assert named(found["inside"]) == ("culprit", OUTER, [moved])
    assert (found["inside"]["good"], found["inside"]["bad"]) == (old, new)
    assert named(found["inside"]["inside"]) == ("culprit", f"{OUTER}/inner", [deep[1]])
    assert done.stderr.index("Culprit for") < done.stderr.index(f"with {OUTER} at")
    assert f"#### Inside {OUTER}/inner: culprit" in done.json["markdown"].replace("\\", "")


def test_a_submodule_that_only_came_along_is_not_blamed(host, tmp_path):
    library = new_repository(tmp_path / "library", {"notes.txt": ""})
    new = library.commit({"notes.txt": "1"})
    host.history()
    commits = [with_submodule(host.upstream, OUTER, library.path, library.first)]
    commits.append(with_submodule(host.upstream, OUTER, library.path, new, native("a")))
    (found,) = host.bisect(commits, knob("a")).json["results"]
    assert found["commits"] == commits[1:] and found["inside"] is None
    assert found["notes"][-1].endswith("Moving it back does not fix the test.")


def test_a_pin_is_searched_with_no_compile_of_pytorch(host, new_machine, tmp_path):
    pinned = new_repository(tmp_path / "pinned", {"make.py": _MAKE, "pinned.py": "VALUE = 0\n"})
    inner = [pinned.commit(files) for files in ({"a": ""}, {"pinned.py": "VALUE = 1\n"}, {"b": ""})]
    reads = python("a", "import pinned; return pinned.VALUE")
    commits = host.history({**reads, "pins/it.txt": pinned.first}, {"pins/it.txt": inner[-1]})[1:]
    machine = new_machine(host.upstream.path)
    package = {"repository": str(pinned.path), "pin": "pins/it.txt", "command": ["python", "make.py"]}
    machine.configure(build={"packages": {"it": package}})
    done = machine.run("bisect", *host.arguments(commits, knob("a")), "--json")
    (found,) = done.json["results"]
    assert answers(done, commits) == [("culprit", [1])] and named(found["inside"]) == ("culprit", "it", [inner[1]])
    assert "Building it at" in done.stderr and "Compiling" not in done.stderr


def test_a_pin_of_the_toolchain_is_searched_after_the_commit_that_moved_it_is_named(contained, sample, tmp_path):
    machine, pin = contained.machine, ".ci/docker/ci_commit_pins/triton.txt"
    pinned = new_repository(tmp_path / "pinned", {"make.py": _MAKE, "pinned.py": "VALUE = 0\n"})
    inner = [pinned.commit(files) for files in ({"pinned.py": "VALUE = 1\n"}, {"b": ""})]
    label = '--format={{index .Labels "torchrepro.toolchain"}}'
    ours = machine.podman("inspect", label, f"torchrepro-sample:{sample.nights[-2]}")
    (machine.config / "docker").mkdir()
    (machine.config / "docker/Dockerfile.pinned").write_text(
        f"FROM {ours}\nCOPY commit/{pin} /pin\nRUN cd /opt/venv/lib/*/site-packages"
        f' && echo "VALUE = $(grep -c {inner[-1]} /pin)" > pinned.py\n'
    )
    package = {"repository": str(pinned.path), "pin": pin, "command": ["python", "make.py"]}
    machine.configure(toolchain={"dockerfile": "Dockerfile.pinned"}, pins={"it": package})
    reads = python("a", "import pinned; return pinned.VALUE")
    commits = contained.history({**reads, pin: pinned.first}, {pin: inner[-1]})[1:]
    done = contained.bisect(commits, knob("a"))
    (found,) = done.json["results"]
    assert answers(done, commits) == [("environment", [1])] and named(found["inside"]) == ("culprit", "it", inner[:1])
    assert done.stderr.index(f"pin moved in {commits[1][:12]}") < done.stderr.index("Building it at")
    assert "No other package differs" not in done.json["markdown"]
