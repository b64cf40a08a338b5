"""The RHEL Dockerfiles need hosts that the tests cannot reach, so check that they agree with their config."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
import yaml

from torchrepro.config.loader import load_config

ROOT = Path(__file__).parents[2]


def load(name):
    return yaml.load((ROOT / "config/platforms" / f"{name}.yml").read_text(), yaml.BaseLoader)


@pytest.fixture(params=["cuda", "rocm", "cpu"])
def toolchain(request):
    base, own = load("_rhel9")["toolchain"], load(request.param)["toolchain"]
    return base | own | {"args": base["args"] | own.get("args", {})}


@pytest.fixture
def dockerfile(toolchain):
    text = (ROOT / "docker" / toolchain["dockerfile"]).read_text()
    return re.sub(r"(?m)^#.*\n", "", text).replace("\\\n", "")


def test_the_label_comes_first_so_that_every_layer_carries_it(dockerfile):
    assert re.findall(r"(?m)^FROM .*\n(.*)", dockerfile) == ["LABEL torchrepro.kind=toolchain"]


def test_arguments_and_secrets_are_those_of_the_config(toolchain, dockerfile):
    assert set(re.findall(r"(?m)^ARG (?!TORCHREPRO_)(.*)", dockerfile)) == toolchain["args"].keys()
    assert "ARG TORCHREPRO_SECRETS\nRUN --mount=type=secret" in dockerfile
    assert ("ARG TORCHREPRO_ATTEMPT\nRUN bash /opt/toolchain/triton.sh" in dockerfile) == ("triton" in dockerfile)
    assert set(re.findall(r"type=secret,id=(\w+)", dockerfile)) == toolchain["secrets"].keys()


def test_every_copied_file_is_in_the_context(toolchain, dockerfile):
    context = [f"commit/{path}" for path in toolchain["from_commit"]] + [
        str(path.relative_to(ROOT / "docker"))
        for entry in toolchain["context"]
        for path in (ROOT / "docker" / entry).iterdir()
    ]
    for sources in re.findall(r"(?m)^COPY (.*) \S+$", dockerfile):
        for source in sources.split():
            assert any(fnmatch(path, re.sub("/$", "/*", source)) for path in context), source


def test_each_script_and_its_variables_are_there_before_it_runs(dockerfile):
    for run in re.finditer(r"(?m)^RUN bash /opt/toolchain/(\S+)", dockerfile):
        before = dockerfile[: run.start()]
        assert f"rhel/{run[1]}" in before
        for name in re.findall(r"\$\{?([A-Z][A-Z_0-9]+)", (ROOT / "docker/rhel" / run[1]).read_text()):
            assert re.search(rf"ARG {name}\n| {name}=", before), name


def test_new_requirements_do_not_reinstall_the_sdk(dockerfile):
    later = dockerfile.partition("COPY commit/ ")[2]
    assert re.findall(r"(?m)^RUN bash /opt/toolchain/(\S+)", later) in (
        ["requirements.sh"],
        ["requirements.sh", "triton.sh"],
    )


@pytest.mark.parametrize("name", ["cuda", "cuda-extras", "rocm", "cpu"])
def test_no_build_name_takes_a_branch_that_is_for_upstreams_own_images(name):
    platform = load_config(name).platform
    for env in (platform.build.env, platform.env):
        assert not re.search("gcc|clang|-pch|xla|xpu|libtorch|debug|san\\b", env["BUILD_ENVIRONMENT"])
        assert ("rocm" in env["BUILD_ENVIRONMENT"]) == (name == "rocm")


def test_the_build_commands_are_in_the_image(dockerfile):
    build = load("_rhel9")["build"]
    for command in (build["command"], build["incremental"]):
        assert re.search(rf"(?m)^COPY .*rhel/{Path(command[-1]).name} .*{Path(command[-1]).parent}/$", dockerfile)


def test_the_libraries_that_rocm_bundles_are_on_every_search_path():
    variables = dict(re.findall(r"(\w+)=(\S+)", (ROOT / "docker/Dockerfile.rhel9-rocm").read_text()))
    folders = {"C_INCLUDE": "include", "CPLUS_INCLUDE": "include", "PKG_CONFIG": "lib/pkgconfig"}
    for name, folder in (folders | {"LIBRARY": "lib", "LD_LIBRARY": "lib"}).items():
        assert f"/opt/rocm/lib/rocm_sysdeps/{folder}" in variables[f"{name}_PATH"].split(":")
