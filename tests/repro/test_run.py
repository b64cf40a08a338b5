"""`run`, and --torch on other commands, against a local index of the sample."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from engine_fixtures import path_without_engines
from knobs import FILE, knob
from lab import ROOT, failed_ids, wait_for
from nightly_index import edit_wheel
from published_index import asserts, environment, tree_of
from small_wheels import wheel

PRINTS = "import torch\nprint('on', torch.__version__)\n"


def verdict(done):
    return done.json["results"][0]["verdict"]


def test_a_release_needs_no_repository_and_then_no_network(user):
    user.machine.env["TORCHREPRO_UPSTREAM"] = "no-such-folder"
    done = user.run(PRINTS, "--torch", "2.3")
    torch = done.json["image"]["torch"]
    assert (done.json["conclusion"], torch["version"], torch["pins"]) == ("success", "2.3.0+cpu", ["torch==2.3.0+cpu"])
    assert f"Using torch 2.3.0+cpu, built for CPU, on Python {torch['python']}." in done.stderr
    assert "| on 2.3.0+cpu" in done.stderr
    user.server.asked.clear()
    assert failed_ids(user.run(asserts("old"), "--torch", "2.3", code=1).json) == ["repro.py"]
    assert user.server.asked == []


def test_each_way_to_name_a_version(user):
    night = user.index.nights[8, 2]
    of_night = f"2.8.0.dev{night.replace('-', '')}+cpu"
    newest = f"2.12.0.dev{user.index.nights[12, 2].replace('-', '')}+cpu"
    file = user.index.release("2.1.0")
    address = f"{user.url}/{file.relative_to(user.index.folder)}"
    names = {
        night: of_night,
        of_night: of_night,
        "nightly": newest,
        "latest": "2.11.0+cpu",
        "torch==2.5.0": "2.5.0+cpu",
    }
    for name, version in (names | {str(file): "2.1.0+cpu", address: "2.1.0+cpu"}).items():
        assert user.run(PRINTS, "--torch", name).json["image"]["torch"]["version"] == version
    # The line says what `latest` was, and that is also what no --torch means.
    assert "--torch 2.11.0+cpu" in user.run(PRINTS).json["reproduce"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--torch", "2.4.7"], "The nearest: 2.4.0 and 2.5.0."),
        (["--torch", "2026-01-03"], "Nightly wheels expire."),
        (["--torch", "2.4.0+rocm6.2"], "No wheel of 2.4.0+rocm6.2"),
        (["--torch", "./nothing"], "does not exist"),
        (["--torch", "."], "neither a wheel nor an environment"),
        (["--torch", "main"], "A commit goes by --sha."),
        (["--torch", "2.4.0", "--sha", "abc123"], "do not go together"),
        (["--torch", "2.4.0", "--pip", "torch<2"], "torch is never replaced"),
        (["--torch", "2.4.0", "--pip", "./mine"], "your own files go by --file"),
        (["--torch", "2.4.0", "--pip", "x @ https://me:hunter2@example.invalid/x.whl"], "its login would be stored"),
        (["--torch", "2.4.0", "--pip", "vision==0.5"], "vision==0.5 depends on torch==2.5.0"),
        (["--torch", "2.4.0", "--pip", "typo"], "typo was not found"),
        (["--torch", "2.4.0", "--bad-if", "WRONG|"], "does not match an empty output"),
    ],
)
def test_what_cannot_be_had_is_refused_with_the_way_round(user, arguments, said):
    done = user.run(PRINTS, *arguments, code=2)
    assert said in " ".join(done.stderr.split())
    assert "hunter2" not in done.output
    assert user.machine.records() == []
    assert not list(user.machine.home.glob("cache/packages/.draft-*"))


def test_pypi_stands_in_for_an_index_that_is_down_but_a_broken_download_is_no_fault_of_the_wheel(user):
    user.server.fails = lambda path: 403 if path.startswith("/whl") else None
    done = user.run(PRINTS, "--torch", "2.4.0")
    assert "cannot be reached, so PyPI's builds are used" in " ".join(done.stderr.split())
    assert done.json["image"]["torch"]["pins"] == ["torch==2.4.0"]
    user.server.fails = lambda _path: None
    shutil.rmtree(user.machine.home / "cache")
    assert user.call("repro", "--json").json["differences"] == []
    user.server.fails = lambda path: 500 if path.endswith(".whl") else None
    assert "Check the network" in user.run(PRINTS, "--torch", "2.5.0", code=3).stderr


@pytest.mark.parametrize(("capability", "build"), [("9.0", "cu130"), ("7.0", "cu126")])
def test_a_host_with_a_gpu_gets_the_newest_cuda_that_has_kernels_for_it(user, capability, build):
    for one in ("cu118", "cu126", "cu130", "rocm6.4"):
        edit_wheel(user.index.add_build("2.9.0", one), "torch/cuda/__init__.py", "def device_count(): return 1\n")
    user.index.list_all()
    listing = "echo 'GPU 0: NVIDIA X (UUID: GPU-0abc)'"
    user.machine.program("nvidia-smi", f'case "$1" in *compute_cap) echo {capability};; *) {listing};; esac')
    record = user.run("import os\nassert os.environ['CUDA_VISIBLE_DEVICES'] == '0'\n", "--torch", "2.9.0").json
    assert (record["image"]["torch"]["version"], record["platform"]) == (f"2.9.0+{build}", "cuda-wheel")
    assert [step["kind"] for step in record["steps"]] == ["gpu-count", "command"]
    assert user.run(PRINTS, "--torch", "2.9.0+cpu").json["host"]["gpus"] == []


def test_the_python_is_one_that_the_wheel_supports(user):
    own = f"3.{sys.version_info.minor}"
    other = user.index.release("2.4.0")
    other.rename(other.with_name(other.name.replace("py3-none", "cp38-cp38")))
    (user.index.folder / "pypi/torch" / other.name.replace("+cpu", "")).unlink()
    user.index.list_all()
    said = " ".join(user.run(PRINTS, "--torch", "2.4.0", "--python", own, code=2).stderr.split())
    assert f"Python {own} does not fit: 2.4.0 is for 3.8. Name another with --python, such as 3.8." in said


def test_a_package_gets_the_version_for_each_torch_and_its_programs_run_there(user):
    for minor in (3, 7):
        record = user.run("import vision\n", "--torch", f"2.{minor}.0", "--pip", "vision").json
        assert f"vision==0.{minor}" in record["image"]["torch"]["pins"]
    done = user.call("run", "--command", "tool", "--torch", "2.3.0", "--pip", "tool", "--engine=host")
    assert "| tool on 2.3.0+cpu" in done.output


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_scripts_inline_dependencies_count_as_pip_but_never_choose_the_torch(user, saved):
    block = '# /// script\n# dependencies = [\n#   "torch>=9",\n#\n#   "tool<2",\n# ]\n# ///\n'
    done = user.run(saved(f"{block}import tool\nassert tool.VERSION == 1\n"), "--torch", "2.3.0")
    assert done.json["image"]["torch"]["pip"] == ["tool<2"]
    assert "is not valid" in user.run("# /// script\n# dependencies = [\n# ///\n", "--torch", "2.3.0", code=2).stderr


def test_a_missing_package_gets_advice(user):
    assert "--pip tool" in " ".join(user.run("import tool\n", "--torch", "2.3.0", code=1).stderr.split())


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("print('WRONG')", 1),
        ("print('right')", 0),
        ("print('WRONG'); print('x' * 2**25)", 1),
        ("raise ValueError('WRONG')", 1),
        ("print('WRONG' if 1 / 0 else 'right')", 4),  # Its traceback quotes the word.
        ("import warnings\nwarnings.warn('careful') and 'WRONG'", 0),
    ],
)
def test_bad_if_goes_by_the_output_and_a_crash_is_not_good(user, text, code):
    record = user.run(text, "--torch", "2.3.0", "--bad-if", "WR.NG", "--quiet", code=code).json
    user.call("repro", record["id"], code=code)


def test_a_replay_is_exact_after_gc_and_on_another_machine_or_says_how_it_differs(new_user):
    user, other = new_user(), new_user()
    record = user.run("import tool\nassert tool.VERSION != 2\n", "--torch", "2.3.0", "--pip", "tool", code=1).json
    user.script("")
    wheel(user.index.folder / "pypi/tool", "tool", "3")
    user.machine.env["PATH"] = str(path_without_engines(user.machine.path / "programs"))
    user.call("gc", "--max-size=1k")
    assert not list(user.machine.home.glob("cache/packages/*")) + list(user.machine.home.glob("cache/uv/*"))
    done = user.call("repro", "--json", code=1)
    assert (verdict(done), done.json["differences"]) == ("reproduced", [])
    assert user.call("test", "--category=script", "--replay", record["id"], "--json", code=1).json["differences"] == []

    done = user.call("repro", record["id"], "--torch", "2.4.0", "--json")
    assert "torch: 2.3.0+cpu then, 2.4.0+cpu here" in done.json["differences"]

    copy = shutil.copytree(user.machine.home / "runs" / record["id"], other.machine.path / "sent")
    assert verdict(other.call("repro", copy, "--engine=host", "--json", code=1)) == "reproduced"


def test_somebody_elses_record_installs_from_the_index_alone_and_never_unasked_on_the_host(new_user):
    user, other = new_user(), new_user()
    record = user.run(asserts("old"), "--torch", "2.3.0", code=1).json
    copy = shutil.copytree(user.machine.home / "runs" / record["id"], other.machine.path / "sent")
    other.machine.env["PATH"] = str(path_without_engines(other.machine.path / "programs"))
    assert "is not installed" in other.call("repro", copy, code=3).stderr
    stored = json.loads((copy / "run.json").read_text())
    stored["image"]["torch"]["pins"].append(f"tool @ {user.url}/mine.tar.gz")
    (copy / "run.json").write_text(json.dumps(stored))
    assert "only from an index" in " ".join(other.call("repro", copy, "--engine=host", code=2).stderr.split())
    assert "/mine.tar.gz" not in user.server.asked


def test_the_other_commands_take_a_run_of_a_script(user):
    record = user.run(asserts("old"), "--torch", "2.3.0", code=1).json
    assert "the knob is turned" in user.call("logs").stdout
    user.call("report", "--output=page", code=None)
    assert "the knob is turned" in (user.machine.path / "page/report.html").read_text()
    user.call("triage", code=None)
    assert "--script" in user.call("bisect", code=2).stderr
    assert "the knob is turned" in user.call("shell", input=b"repro\n", code=1).output
    again = user.call(*shlex.split(record["reproduce"])[1:], "--json", code=1).json
    assert again["image"] == record["image"]


def test_an_environment_is_only_read_and_a_replay_sees_that_it_changed(user):
    env = user.machine.path / "my env"
    site = environment(env, user.index.release("2.3.0"), wheel(user.machine.path, "tool", "1"))
    wheel(user.index.folder / "whl/cpu/vision", "vision", "0.3+cpu", requires=["torch==2.3.0"])
    (site / "hook.pth").write_text("import tool\n")
    user.machine.env.pop("PYTHONDONTWRITEBYTECODE", None)
    before = tree_of(env)
    text = "import tool, vision\nassert tool.VERSION == '1'\n" + asserts("old")
    record = user.run(text, "--torch", "my env", "--pip", "vision", "--pip", "tool", engine=None, code=1).json
    assert (record["image"]["torch"]["pins"], record["host"]["engine"]) == (["vision==0.3+cpu"], "host")
    assert record["failures"][0]["message"] == "AssertionError: the knob is turned"
    assert user.call("repro", "--json", code=1).json["differences"] == []
    found = user.bisect(asserts("old"), "--good=2.1.0", "--bad", "my env/", engine=None).found
    assert (found["good_release"], found["bad_release"]) == ("2.2.0", "2.3.0")
    user.bisect(PRINTS, "--good=2.2.0", "--bad", env, "--metric=memory", engine=None, code=None)
    assert tree_of(env) == before

    (site / "torch/knob_old.py").write_text("def value(): return 0\n")
    done = user.call("repro", record["id"], "--json")
    assert verdict(done) == "not-reproduced"
    assert done.json["differences"] == ["the environment: its files are not the same, though its versions are"]
    shutil.unpack_archive(wheel(user.machine.path, "more", "1"), site, "zip")
    assert user.call("repro", record["id"], "--json").json["differences"] == ["packages: none then, more==1 here"]


def test_an_environment_goes_by_its_python_too_and_before_a_version_of_its_name(user):
    environment(user.machine.path / "v2.4.0", user.index.release("2.3.0"))
    for name in ("v2.4.0", "v2.4.0/bin/python"):
        assert user.run(PRINTS, "--torch", name).json["image"]["torch"]["version"] == "2.3.0+cpu"
    assert "is neither a wheel nor" in user.run(PRINTS, "--torch=v2.4.0/bin", code=2).stderr
    assert "no such folder" in " ".join(user.run(PRINTS, "--torch=mistyped", code=2).stderr.split())


def test_on_the_host_a_script_inherits_no_variable_that_a_replay_would_not_compare(user):
    user.machine.env |= {"MY_FLAG": "1", "PYTHONOPTIMIZE": "1", "OMP_NUM_THREADS": "3"}
    text = "import os\nassert 0, [os.environ.get(name) for name in ('MY_FLAG', 'OMP_NUM_THREADS')]\n"
    assert user.run(text, "--torch=2.3.0", code=1).json["failures"][0]["message"] == "AssertionError: [None, '3']"


UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): self.skipTest('no')\n"


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("# To do.\n", 2, "has no code"),
        ("import torch\ndef test_a():\n    assert 0\n", 2, "--command 'pytest repro.py' --file repro.py"),
        (UNITTEST, 2, "never runs them"),
        (UNITTEST + "unittest.main()\n", 4, "all skipped"),
        (UNITTEST + "    def test_b(self): pass\nunittest.main()\n", 0, "SUCCESS"),
        ("print('=== 2 skipped, 1 warning in 0.01s ===')\n", 4, "all skipped"),
        ("def test_a():\n    pass\ntest_a()\n", 0, "SUCCESS"),
    ],
)
def test_a_script_that_checks_nothing_is_not_green(user, text, code, said):
    assert said in " ".join(user.run(text, "--torch=2.3.0", code=code).stderr.split())


def test_the_scripts_that_describe_an_environment_are_for_python_3_8():
    """ruff and `ast` know the grammar alone, so this looks for the later library calls that are easy to write."""
    for name in ("describe", "installed", "with_files", "measure", "loaded", "prepare_packages", "host_python"):
        text = (ROOT / "docker/scripts" / f"{name}.py").read_text()
        nodes = ast.walk(ast.parse(text, feature_version=(3, 8)))
        annotations = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes]
        assert "__future__" in text or not any(isinstance(one, ast.Subscript | ast.BinOp) for one in annotations), name
        assert not re.findall(
            r" \|= \{|\} \| |\.remove(?:prefix|suffix)\(|strict=|is_relative_to|\.waitstatus", text
        ), name


def test_runs_and_triage_tell_one_script_from_another(user):
    user.call("run", user.script(PRINTS, "first.py"), "--torch=2.2.0", "--engine=host")
    user.run(asserts("old"), "--torch=2.3.0", code=1)
    user.machine.env["COLUMNS"] = "200"
    assert re.search(r"repro\.py +2\.3\.0\+cpu .*\n.*first\.py +2\.2\.0\+cpu", user.call("runs").output)
    assert "no earlier run" in user.call("triage", code=None).output
    assert "bisect --bad 2.3.0+cpu --script FILE" in user.call("bisect", code=2).stderr


def test_a_wheel_that_is_written_again_is_installed_again(user):
    file = shutil.copy(user.index.release("2.3.0"), user.machine.path)
    user.run("import torch\nassert torch.mended\n", "--torch", file, code=1)
    edit_wheel(file, "torch/__init__.py", "mended = True\n")
    user.run("import torch\nassert torch.mended\n", "--torch", file)


def test_what_a_script_or_a_shell_does_to_torch_on_the_host_reaches_no_later_run(user):
    edits = "import torch\nopen(torch.__file__, 'a').write('edited = True')\n"
    is_clean = "import torch\nassert not hasattr(torch, 'edited')\n"
    user.run(edits, "--torch", "2.3.0")
    user.run(is_clean, "--torch", "2.3.0", "--pip", "tool")
    user.run(is_clean, "--torch", "2.3.0")
    shell = f"python -c {shlex.quote(edits)}; python -c {shlex.quote(is_clean)}\n"
    user.call("shell", "--torch", "2.3.0", "--engine=host", input=shell.encode(), code=1)
    assert "Installing" not in user.run(is_clean, "--torch", "2.3.0").stderr


def test_a_library_that_is_overwritten_in_a_shell_is_downloaded_again(user):
    wheel(user.index.folder / "pypi/large", "large", "1", {"large.py": f"VALUE = 1 #{' ' * 2**21}\n"})
    edits = b"echo 'VALUE = 2' >$(python -c 'import large; print(large.__file__)')\n"
    user.call("shell", "--torch=2.3.0", "--pip=large", "--engine=host", input=edits)
    user.run("import large\nassert large.VALUE == 1\n", "--torch=2.4.0", "--pip=large")


def test_a_large_download_is_announced_first_though_the_index_lists_no_size(user):
    wheel(user.index.folder / "pypi/large", "large", "1", {"large.txt": " " * 65 * 2**20})
    assert "Installing torch 2.3.0+cpu, a download of 65" in user.run(PRINTS, "--torch=2.3.0", "--pip=large").stderr
    assert "a download of" not in user.run(PRINTS, "--torch=2.4.0", "--pip=large").stderr


def test_an_install_that_was_killed_before_its_end_is_made_again(user):
    machine, mark = user.machine, user.machine.path / "imported"
    stalls = (
        f"import os, time\nif not os.path.exists({str(mark)!r}):\n    os.mkdir({str(mark)!r})\n    time.sleep(60)\n"
    )
    edit_wheel(user.index.release("2.3.0"), "torch/__init__.py", stalls)
    with machine.started(*machine.launcher, "run", user.script(PRINTS), "--torch=2.3.0", "--engine=host") as process:
        wait_for(mark.exists)
        process.kill()
    assert "Installing torch" in user.run(PRINTS, "--torch=2.3.0").stderr
    (entry,) = machine.home.glob("cache/packages/*/image.json")
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"labels": {}}))  # As before its last step.
    assert "Installing torch" in user.run(PRINTS, "--torch=2.3.0").stderr


def test_gc_takes_the_downloads_with_any_release_that_links_to_them(user):
    user.machine.env["PATH"] = str(path_without_engines(user.machine.path / "programs"))
    user.run(PRINTS, "--torch=2.3.0")
    for path in tree_of(user.machine.home / "cache/packages"):
        os.utime(path, (1000, 1000), follow_symlinks=False)
    recent = user.run(PRINTS, "--torch=2.4.0").json["image"]["id"]
    left = user.call("gc", "--json").json["left"]
    assert left == pytest.approx(user.call("gc", "--json").json["left"], rel=0.01)
    assert [path.name for path in user.machine.home.glob("cache/packages/*/")] == [recent]
    assert not (user.machine.home / "cache/uv/cache").exists()
    assert "Installing" not in user.run(PRINTS, "--torch=2.4.0").stderr


def test_a_script_in_a_container_cannot_have_a_package_built_on_the_host(python_image, user):
    built, source = user.machine.path / "built", user.machine.path / "dep-1"
    source.mkdir()
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    )
    (source / "own.py").write_text(f"import os\nopen({str(built)!r}, 'w').write(os.environ.get('MY_TOKEN', ''))\n")
    shutil.make_archive(user.index.folder / "dep-1", "gztar", source.parent, source.name)
    needed, user.machine.env["MY_TOKEN"] = f"dep @ {user.url}/dep-1.tar.gz", "hunter2"
    text = f'# /// script\n# dependencies = ["{needed}"]\n# ///\nimport dep\n'
    assert "only for one that --pip names" in " ".join(
        user.run(text, "--torch=2.3.0", engine="podman", code=2).stderr.split()
    )
    assert not built.exists()
    user.run(text, "--torch=2.3.0", "--pip", needed, engine="podman", code=2)
    assert built.read_text() == ""


def test_a_script_sees_none_of_the_hosts_packages(user):
    assert "No module named 'pytest'" in user.run("import pytest\n", "--torch", "2.3.0", code=1).output


def test_with_no_engine_a_script_runs_on_the_host_and_pytorchs_tests_only_if_asked(user):
    user.machine.env["PATH"] = str(path_without_engines(user.machine.path / "programs"))
    done = user.run(PRINTS, "--torch", "2.3.0", engine=None)
    assert "so this runs on the host, with no isolation" in " ".join(done.stderr.split())
    test = ("test", "--category=cpu", "--platform=sample", "--torch=2.8.0", "-i", FILE, "--json")
    assert "--engine host" in user.call(*test, code=3).stderr
    assert failed_ids(user.call(*test, "--engine=host", code=1).json) == [knob("a"), knob("b")]


def test_in_podman(python_image, user):
    outside = user.machine.path / "outside"
    outside.touch()
    text = f"import os, vision\nassert not (os.path.exists({str(outside)!r}) or os.access(vision.__file__, os.W_OK))\n"
    record = user.run(text + asserts("a"), "--torch", "2.8.0", "--pip", "vision", engine=None, code=1).json
    assert (record["host"]["engine"], record["failures"][0]["message"]) == (
        "podman",
        "AssertionError: the knob is turned",
    )
    shell = user.call("shell", "--torch", "2.8.0", "--pip", "tool", input=b"tool\n")
    assert "tool on 2.8.0+cpu" in shell.stdout

    test = ("test", "--category=cpu", "--platform=sample", "--torch=2.8.0", "-i", FILE, "--json")
    tested = user.call(*test, code=1).json
    try:
        assert (failed_ids(tested), tested["sha"]) == ([knob("a"), knob("b")], user.index.commits[8, 5][0])
        assert "--sha" not in tested["reproduce"]
        assert verdict(user.call("repro", "--json", code=1)) == "reproduced"
        earlier = user.call("repro", tested["id"], "--torch=2.7.0", "--json").json
        assert {result["verdict"] for result in earlier["results"]} == {"not-reproduced"}
    finally:
        entries = (json.loads(path.read_text()) for path in user.machine.home.glob("cache/packages/*/image.json"))
        user.machine.podman("rmi", "--no-prune", *(entry["base"] for entry in entries if entry["owns_base"]))


def test_an_image_of_the_users_gets_packages_beside_its_own_torch(awkward_image, awkward, new_user):
    user, image = new_user(), awkward.inspect("build", "--sha", awkward.sha)["image"]["ref"]
    done = user.run("import tool\n" + PRINTS, "--torch", image, "--pip", "tool", engine=None)
    assert (done.json["sha"], done.json["image"]["torch"]["pins"]) == (awkward.sha, ["tool==2"])
    assert (
        "do not go with"
        in user.run(PRINTS, "--platform=sample", "--image", image, "--pip=vision", engine=None, code=2).stderr
    )


@pytest.mark.parametrize("engine", ["docker", "apptainer"])
def test_a_box_with_another_engine(python_image, new_box, new_user, engine):
    user = new_user(new_box(engine))
    if engine == "docker":
        name, archive = f"docker.io/library/python:3.{sys.version_info.minor}-slim", user.machine.path / "python.tar"
        subprocess.run(["podman", "save", "--quiet", "--output", archive, name], check=True)
        user.machine.call("docker", "load", "--input", archive)
        (user.machine.config / "docker").mkdir()  # This Docker's builds have no network.
        recipe = re.sub(r"(?s)apt-get update.*?python3", "python3", (ROOT / "docker/Dockerfile.python").read_text())
        (user.machine.config / "docker/Dockerfile.python").write_text(recipe)
    record = user.run("import vision\n" + asserts("old"), "--torch=2.3.0", "--pip=vision", engine=None, code=1).json
    assert record["failures"][0]["message"] == "AssertionError: the knob is turned"
    assert record["host"]["engine"] == ("docker" if engine == "docker" else "host")  # Apptainer builds no image.


def test_an_interrupted_test_of_a_release_is_resumed(user):
    machine = user.machine
    test = (
        "test",
        "--category=cpu",
        "--platform=sample",
        "--torch=2.3.0",
        "--engine=host",
        "-i",
        "test_nn",
        "test_torch",
    )
    with machine.started(*machine.launcher, *test) as process:
        wait_for(lambda: machine.records() and machine.records()[0]["steps"][0]["outcome"] != "not-run")
        process.terminate()
        process.wait()
    [interrupted] = machine.records()
    record = user.call("test", "--resume", "--json").json
    assert (record["resumed_from"], record["image"]) == (interrupted["id"], interrupted["image"])
