"""Where a build failed, and when two builds have the same error."""

import io

import pytest

from torchrepro.results.build_errors import first_error
from torchrepro.results.build_failure import BuildFailure, Part, error_line, has_error
from torchrepro.results.logscan import Log

OBJECT = "caffe2/CMakeFiles/torch_cpu.dir/__/aten/src/ATen/native/cpu/Reduce.cpp.AVX2.cpp.o"
ERROR = """In file included from /pytorch/aten/src/ATen/native/cpu/Reduce.cpp:3:
/pytorch/c10/util/Half.h:41:10: error: \u2018narrow_to\u2019 was not declared; did you mean \u2018narrow\u2019?
   41 |   return narrow_to(value);
      |          ^~~~~~~~~"""
OTHER = "/pytorch/c10/util/Half.h:7:1: error: expected ';'\n    7 | int x\n      | ^"
LINKER = "Blas.cpp:(.text+0x1a): undefined reference to `at::native::gemm_stub(int)'"
CMAKE = "CMake Error at cmake/Dependencies.cmake:280 (message):\n  pocketfft not found\nCall Stack:\n  CMakeLists.txt:8"
IMPORT = 'Traceback (most recent call last):\n  File "/venv/torch/nn/init.py", line 9, in <module>\nNameError: no gain'


def log_of(text):
    return Log(io.BytesIO(text.encode()))


def job(said, target=OBJECT):
    return f"[6/9] Building\nFAILED: {target} \nc++ -c x\n{said}\nninja: build stopped: subcommand failed.\n"


def failure_in(text, ran="build"):
    return BuildFailure.read(first_error(log_of(text)), log_of(text), ran)


@pytest.mark.parametrize(
    ("log", "ran", "part"),
    [
        (job(ERROR), "build", Part("target", OBJECT)),
        (job(ERROR, f"[code=1] {OBJECT}"), "build", Part("target", OBJECT)),
        (job(IMPORT, "aten/Functions.h aten/Operators.h"), "wheel", Part("target", "aten/Functions.h")),
        (job(ERROR, "-t clean"), "build", Part("build")),
        (CMAKE, "build", Part("configure")),
        (job(CMAKE, "build.ninja"), "target", Part("configure")),
        (IMPORT, "import", Part("import")),
    ],
)
def test_the_least_part_is_read_from_the_log(log, ran, part):
    assert failure_in(log, ran).part == part


@pytest.mark.parametrize(
    ("log", "files", "words"),
    [
        (
            job(ERROR),
            {"c10/util/Half.h", "aten/src/ATen/native/cpu/Reduce.cpp"},
            ["return narrow_to(value);", "narrow_to"],
        ),
        (job(LINKER, "lib/libtorch.so"), {"aten/src/ATen/native/Blas.cpp"}, ["gemm_stub"]),
        (IMPORT, {"torch/nn/init.py"}, []),
    ],
)
def test_an_error_names_files_and_words(log, files, words):
    others = {"aten/src/ATen/native/Reduce.cpp", "c10/util/NotHalf.h", "torch/init.py"}
    failure = failure_in(log)
    assert (failure.named_among(files | others), failure.words[:2]) == (files, words)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (ERROR, ERROR.replace("41", "1058").replace(":10:", ":3:").replace("/pytorch", "/work/tree"), True),
        (ERROR, ERROR.partition("\n")[2].replace("\u2018narrow\u2019", "'arrow'").replace("\u2018", "'"), True),
        (ERROR, f"{OTHER}\n{ERROR}", True),
        (ERROR, OTHER, False),
        (ERROR, ERROR.replace("Half.h", "Float8.h"), False),
        (OTHER, OTHER.replace("int x", "int y"), False),
        ("a.cpp:1:1: error: size is 8", "a.cpp:1:1: error: size is 4", False),
        (LINKER, LINKER.replace("0x1a", "0x2f0"), True),
        (LINKER, LINKER.replace("gemm", "gemv"), False),
        (CMAKE, CMAKE.replace("280", "291").replace(":8", ":9"), True),
        (CMAKE, CMAKE.replace("pocketfft", "sleef"), False),
        (IMPORT, IMPORT.replace("line 9", "line 12"), True),
        (IMPORT, IMPORT.replace("gain", "fan"), False),
    ],
)
def test_two_errors_are_the_same_whatever_moves(first, second, is_same):
    assert has_error(failure_in(job(first)).error, failure_in(job(second)).error, log_of(job(second))) == is_same


def test_one_line_says_what_the_error_is():
    lines = [error_line(failure_in(job(said)).error) for said in (ERROR, CMAKE, IMPORT)]
    assert lines == [ERROR.splitlines()[1], f"{CMAKE.splitlines()[0]} pocketfft not found", "NameError: no gain"]
