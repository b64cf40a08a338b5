"""The jobs that a change is said to run again are those that real ninja runs."""

import os
import re
import shutil
import subprocess
import time

import pytest

from lab import lacking
from torchrepro.images.build_graph import BuildGraph

FILES = {
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.18)
project(graph C)
configure_file(config.h.in config.h)
set(made "${CMAKE_SOURCE_DIR}/made.h")
add_custom_command(OUTPUT ${made} COMMAND cp "${CMAKE_SOURCE_DIR}/ops.yaml" ${made} DEPENDS ops.yaml VERBATIM)
add_library(plain SHARED a.c b.c c.c hip/HIPBlas.c ${made})
add_library(precompiled STATIC d.c e.c)
target_precompile_headers(precompiled PRIVATE pch.h)
add_library(unused EXCLUDE_FROM_ALL a.c)
include_directories(${CMAKE_BINARY_DIR})
""",
    "a.c": '#include "one.h"\n#include "third_party/library/api.h"\n',
    "b.c": '#include "one.h"\n#include "made.h"\n',
    "c.c": '#include "made.h"\n#include <config.h>\n',
    "pch.h": '#include "two.h"\n',
    **dict.fromkeys(("d.c", "e.c", "hip/HIPBlas.c", "one.h", "two.h", "ops.yaml", "config.h.in"), ""),
    **dict.fromkeys(("third_party/library/api.h", "unbuilt.cu"), ""),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    if not all(map(shutil.which, ("cmake", "ninja", "cc"))):
        lacking("cmake, ninja or a C compiler is not installed")
    tree = tmp_path_factory.mktemp("graph") / "a tree"
    for name, text in FILES.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)
    subprocess.run(
        "cmake -GNinja -B build -DCMAKE_C_COMPILER_FORCED=1 && ninja -C build", shell=True, cwd=tree, check=True
    )
    return tree


def objects(graph, path, regenerates=True):
    return (graph.rebuilt([[path]], regenerates)[0] & graph.objects).bit_count()


@pytest.mark.parametrize(
    ("path", "count"), [("a.c", 1), ("one.h", 2), ("two.h", 3), ("ops.yaml", 2), ("unbuilt.cu", 0)]
)
def test_a_change_rebuilds_what_ninja_does(tree, path, count):
    before, later = (tree / path).stat().st_mtime_ns, time.time_ns() + 10**10
    os.utime(tree / path, ns=(later, later))
    plan = subprocess.check_output(["ninja", "-C", tree / "build", "-n"], text=True)
    os.utime(tree / path, ns=(before, before))
    assert objects(BuildGraph.read(tree / "build"), path) == len(re.findall("Building C object", plan)) == count


def test_a_template_a_submodule_and_a_hipified_source_stand_for_what_the_compiler_reads(tree):
    graph = BuildGraph.read(tree / "build")
    assert [objects(graph, path) for path in ("config.h.in", "third_party/library", "cuda/CUDABlas.c")] == [1, 1, 1]
    assert [objects(graph, "third_party/lib"), objects(graph, "ops.yaml", regenerates=False)] == [0, 0]


@pytest.mark.parametrize("name", [".ninja_deps", ".ninja_log", "build.ninja"])
def test_a_damaged_file_gives_a_smaller_graph_or_none(tree, tmp_path, name):
    build = shutil.copytree(tree / "build", tmp_path / "build")
    whole = (build / name).read_bytes()
    for damaged in (whole[: len(whole) // 2 + 1], whole[:16] + b"\xff" * 50, b""):
        (build / name).write_bytes(damaged)
        graph = BuildGraph.read(build)
        assert graph is None or objects(graph, "one.h") <= 2
    (build / name).unlink()
    assert BuildGraph.read(build) is None
