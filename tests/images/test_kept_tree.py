"""A build in the kept tree compiles no more than it must, and gives the wheel that an empty tree gives."""

import re
import shutil
import signal
import sys

import pytest

from knobs import before_build, native
from lab import lacking, wait_for

NATIVE = "aten/src/ATen/native"
FUNCTIONS = f"{NATIVE}/native_functions.yaml"
CONFIGURE = "tools/setup_helpers/cmake.py"
GENERATE = "torchgen/gen.py"
KERNELS = {"Activation", "BinaryOps", "LinearAlgebra", "ReduceOps", "SoftMax", "UnaryOps"}


def compiled(done):
    return set(re.findall(r"Building CXX object \S+/(\w+)\.cpp\.o", done.output))


def also_generate(path, text):
    return {GENERATE: ("        STAMP.touch()", f"        write_if_changed({path}, {text!r})\n        STAMP.touch()")}


@pytest.mark.parametrize(
    ("change", "objects"),
    [
        pytest.param({"torch/nn/extra.py": "x = 1\n", "torch/utils/data.py": None}, set(), id="python"),
        pytest.param({f"{NATIVE}/SoftMax.cpp": ("total = 0.0", "total = 1.0")}, {"SoftMax"}, id="source"),
        pytest.param({"torch/csrc/shim.h": ("VERSION 1", "VERSION 2")}, {"c_shim"}, id="header of generated code"),
        pytest.param({FUNCTIONS: ("func: neg", "func: negative")}, {"c_shim"}, id="operators"),
        pytest.param({CONFIGURE: ("import json", "import json  # A comment.")}, set(), id="build script"),
        pytest.param({CONFIGURE: ('"long long"', '"int"')}, KERNELS, id="default of an option"),
        pytest.param(native("new"), {"Knob_new"}, id="new source"),
        pytest.param(also_generate('"torch/_made.py"', "x = 1\n"), set(), id="generated module"),
    ],
)
def test_a_change_and_the_step_back(builder, upstream, change, objects):
    old = upstream.git("rev-parse", "HEAD")
    builder.build(old)
    first = builder.wheel()
    new = upstream.commit(change)
    assert compiled(builder.build(new)) == objects
    assert builder.wheel() == builder.clean_wheel(new)
    assert compiled(builder.build(old)) == objects - {"Knob_new"}
    assert builder.wheel() == first


def test_a_header_that_is_no_longer_generated_cannot_be_included(builder, upstream):
    user = {f"{NATIVE}/User.cpp": "#include <torch/csrc/generated/Made.h>\n"}
    builder.build(upstream.commit(also_generate('"torch/csrc/generated/Made.h"', "") | user))
    upstream.git("checkout", "HEAD~1", "--", GENERATE)
    assert "Made.h: No such file" in builder.build(upstream.commit(), code=1).output


def test_a_generated_module_that_does_not_come_back_is_never_passed_over(builder, upstream):
    old = upstream.git("rev-parse", "HEAD")
    builder.build(upstream.commit(also_generate('"torch/_%s.py" % "made"', "")))
    for _ in range(2):
        assert "An earlier commit generated torch/_made.py" in builder.build(old, code=1).output


def test_hipify_is_undone(builder, upstream):
    builder.machine.env["BUILD_ENVIRONMENT"] = "linux-rocm"
    builder.build(upstream.commit({f"{NATIVE}/cuda/CUDABlas.cu": 'extern "C" int cudaBlas() { return 1; }\n'}))
    assert b"hipBlas" in builder.wheel()["torch/lib/libtorch.so"]
    assert compiled(builder.build(upstream.commit())) == set()
    assert b"hipDeviceSynchronize" in builder.wheel()["torch/_inductor/codegen.py"]
    spared = {"tools/amd_build/build_amd.py": ('["torch/_inductor/codegen.py"]', "[]")}
    sha = upstream.commit({f"{NATIVE}/cuda/CUDABlas.cu": None, f"{NATIVE}/cuda/Other.cu": "", **spared})
    builder.build(sha)
    assert builder.wheel() == builder.clean_wheel(sha)


def test_a_header_that_hipify_edits_as_before_is_not_compiled_again(builder, upstream):
    builder.machine.env["BUILD_ENVIRONMENT"] = "linux-rocm"
    hipified = {
        "tools/amd_build/build_amd.py": ('["torch/', '["torch/csrc/shim.h", "torch/'),
        "torch/csrc/shim.h": ("#pragma once", "#pragma once  // cuda"),
    }
    builder.build(upstream.commit(hipified | before_build("sleep 1  # As long as CMake takes to start.")))
    assert compiled(builder.build(upstream.commit())) == set()
    otherwise = {"tools/amd_build/build_amd.py": ('"hip")\n', '"rocm")\n')}
    assert compiled(builder.build(upstream.commit(otherwise))) == {"c_shim"}


def test_the_copy_of_a_removed_file_is_not_waited_for(builder, upstream):
    mirror = before_build("rm -rf torchgen/packaged; cp -r tools/autograd torchgen/packaged")
    builder.build(upstream.commit({"tools/autograd/a.py": "", "tools/autograd/b.py": "", **mirror}))
    assert compiled(builder.build(upstream.commit({"tools/autograd/b.py": None}))) == set()


def test_files_and_folders_may_swap_places(builder, upstream):
    builder.build(upstream.commit({"docs/a": "", "docs/b/c": "", "torch/gone/__init__.py": ""}))
    upstream.git("rm", "-rq", "docs/a", "docs/b", "torch/gone")
    builder.build(upstream.commit({"docs/a/c": "", "docs/b": ""}))
    tree = builder.machine.path / "kept/tree"
    assert [(tree / name).is_file() for name in ("docs/a/c", "docs/b")] == [True, True]
    assert not (tree / "torch/gone").exists()


def test_a_killed_build_is_resumed_at_another_commit(builder, upstream):
    old = upstream.git("rev-parse", "HEAD")
    builder.build(old)
    first, marker = builder.wheel(), builder.machine.path / "half-way"
    stall = f"python -B tools/build_libtorch.py; touch {marker}; kill -KILL $PPID $$"
    doomed = upstream.commit(before_build(stall) | native("new") | {"torch/extra.py": ""})
    with builder.machine.started(*builder.argv(doomed)) as process:
        wait_for(marker.exists)
        assert process.wait() == -signal.SIGKILL
    assert compiled(builder.build(old)) == set()
    assert builder.wheel() == first


def test_a_build_that_cleans_its_own_tree_works(builder, upstream):
    builder.build(upstream.commit(before_build("git clean -ffdxq") | {"torch/extra.py": ""}))
    sha = upstream.commit({"torch/extra.py": None})
    builder.build(sha)
    assert builder.wheel() == builder.clean_wheel(sha)


PROJECT = """cmake_minimum_required(VERSION 3.18)
project(ops CXX)
file(STRINGS ops.txt ops)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ops.txt)
foreach(op ${ops})
  add_custom_command(OUTPUT ${op}.h COMMAND touch ${op}.h)
  list(APPEND headers ${CMAKE_BINARY_DIR}/${op}.h)
endforeach()
add_library(ops SHARED ops.cpp ${headers})
target_include_directories(ops PRIVATE ${CMAKE_BINARY_DIR})
install(FILES ${headers} DESTINATION include)
"""


def test_real_cmake_and_ninja_forget_the_header_of_a_removed_operator(builder, upstream):
    if not (shutil.which("cmake") and shutil.which("ninja")):
        lacking("cmake or ninja is not installed")
    configure = "test -e build/CMakeCache.txt || cmake -GNinja -B build -DCMAKE_INSTALL_PREFIX=torch"
    pack = f"mkdir -p dist; {sys.executable} -m zipfile -c dist/ops.whl torch/include/*"
    builder.command = ["sh", "-ec", f"{configure}; ninja -C build install; {pack}"]
    builder.build(
        upstream.commit({"CMakeLists.txt": PROJECT, "ops.txt": "add\nmul\nneg\n", "ops.cpp": "#include <add.h>\n"})
    )
    assert "Building CXX" not in builder.build(upstream.commit({"ops.txt": "add\nmul\n"})).output
    assert list(builder.wheel()) == ["add.h", "mul.h"]
    assert "add.h: No such file" in builder.build(upstream.commit({"ops.txt": "mul\n"}), code=1).output


SHADOWED = """cmake_minimum_required(VERSION 3.18)
project(shadowed C)
include(headers.cmake)
add_executable(answer answer.c)
target_include_directories(answer PRIVATE ${CMAKE_BINARY_DIR} first second)
"""
ANSWER = """#include <stdio.h>
#include <value.h>
#if __has_include(<extra.h>)
#define EXTRA 10
#else
#define EXTRA 0
#endif
#ifdef HIDDEN
#undef EXTRA
#define EXTRA 100
#endif
int main(void) { printf("%d", VALUE + EXTRA); }
"""
COMPUTED = 'set(name val)\nfile(CONFIGURE OUTPUT ${name}ue.h CONTENT "#define VALUE 3")\n'


@pytest.fixture
def answer(builder, upstream):
    """Commit a change to a project of real CMake and ninja, build it in the kept tree, and run its program."""
    if not all(map(shutil.which, ("cmake", "ninja", "ccache"))):
        lacking("cmake, ninja or ccache is not installed")
    configure = "cmake -GNinja -B build -DCMAKE_C_COMPILER_FORCED=1 && sleep 0.2"
    steps = (
        f"test -e build/CMakeCache.txt || {{ {configure}; }}; ninja -C build; mkdir -p dist; build/answer > dist/a.whl"
    )
    builder.command = ["sh", "-ec", steps]
    files = {"CMakeLists.txt": SHADOWED, "headers.cmake": "", "answer.c": ANSWER, "second/value.h": "#define VALUE 1"}
    upstream.commit(files | {"first/other.h": ""})

    def build(change, *options):
        done = builder.build(upstream.commit(change), options=options)
        return int((builder.machine.path / "kept/out/a.whl").read_text()), "Building C object" in done.output

    # ccache trusts no header that is as new as the compile.
    builder.machine.env["CCACHE_SLOPPINESS"] = "include_file_mtime,include_file_ctime"
    return build


@pytest.mark.parametrize("mode", ["CCACHE_DIRECT", "CCACHE_DEPEND"])
def test_a_header_that_comes_before_another_is_seen_by_ninja_and_by_ccache(builder, answer, mode):
    builder.machine.env[mode] = "1"
    assert answer({}) == (1, True)
    assert answer({"first/value.h": "#define VALUE 2"}) == (2, True)
    assert answer({"first/value.h": None}) == (1, True)
    assert answer({"first/value.h": "#define VALUE 2"}, "--empty") == (2, True)


def test_a_header_that_is_only_asked_about_or_that_hides_the_systems_is_seen(answer):
    assert answer({}) == (1, True)
    assert answer({"first/unrelated.h": "", "docs/value.md": ""}) == (1, False)
    assert answer({"first/extra.h": ""}) == (11, True)
    assert answer({"first/extra.h": None}) == (1, True)
    # Only <stdio.h> includes it.
    assert answer({"first/stdarg.h": "#include_next <stdarg.h>\n#define HIDDEN"}) == (101, True)


def test_a_header_that_cmake_begins_or_stops_to_generate_is_seen(answer):
    assert answer({}) == (1, True)
    assert answer({"headers.cmake": COMPUTED}) == (3, True)
    assert answer({"headers.cmake": f"{COMPUTED}# A comment."}) == (3, False)
    assert answer({"headers.cmake": f"if(OFF)\n{COMPUTED}endif()"}) == (1, True)


def test_a_new_header_in_the_sample_shadows_one_that_is_up_to_date(builder, upstream):
    builder.build(upstream.git("rev-parse", "HEAD"))
    shim = (upstream.path / "torch/csrc/shim.h").read_text().replace("VERSION 1", "VERSION 2")
    sha = upstream.commit({"aten/src/torch/csrc/shim.h": shim})
    assert compiled(builder.build(sha)) == {"c_shim"}
    assert builder.wheel() == builder.clean_wheel(sha)
