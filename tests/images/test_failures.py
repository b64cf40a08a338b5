"""What a failed build says, and that the kept tree is never its cause."""

import io

import pytest

from knobs import BROKEN
from lab import Upstream
from torchrepro.results.build_errors import first_error, host_fault
from torchrepro.results.logscan import Log
from torchrepro.upstream.checkout import check_out

GIVING_UP = """ninja: build stopped: subcommand failed.
Traceback (most recent call last):
  File "setup.py", line 1, in <module>
subprocess.CalledProcessError: Command '['cmake', '--build', '.']' returned non-zero exit status 1.
ERROR Backend subprocess exited when trying to invoke build_wheel
"""
COMPILER = """In file included from /pytorch/aten/src/ATen/Context.cpp:3:
/pytorch/aten/src/ATen/Context.h:9:10: fatal error: 'ATen/Config.h' file not found
    9 | #include <ATen/Config.h>
      |          ^~~~~~~~~~~~~~~"""
LINKER = """ld.lld: error: undefined symbol: __kmpc_fork_call
>>> referenced by Blas.cpp"""
CMAKE = """CMake Error at cmake/Dependencies.cmake:280 (message):
  pocketfft directory not found, expected
  /pytorch/third_party/pocketfft/
Call Stack (most recent call first):
  CMakeLists.txt:860 (include)"""
GENERATOR = """  File "/pytorch/torchgen/model.py", line 9, in from_yaml
    assert not e, f"leftover entries: {e}"
AssertionError: leftover entries: {'tagz': 'core'}
  in /pytorch/aten/src/ATen/native/native_functions.yaml:8:"""
COMMAND = "ccache /usr/bin/c++ -Werror=return-type " + "-I/pytorch/third_party/x " * 2000
NOISE = "[7/9] Building CXX object c10/util/error.cpp.o\nx.cpp:1:1: warning: unused [-Wno-error]\n" * 5000


def job(said):
    return f"[6/9] Building\nFAILED: a.o \n{COMMAND}\n{said}\n{NOISE}FAILED: b.o\nc++\nb.cpp:1:1: error: b\n{GIVING_UP}"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (job(f"x.h:2:1: warning: first\n{COMPILER}\n1 error generated."), COMPILER),
        (job(f"{LINKER}\nclang++: error: linker command failed with exit code 1"), LINKER),
        (job(f"Traceback (most recent call last):\n{GENERATOR}"), GENERATOR),
        (f"-- Found X\n{CMAKE.replace('Call', chr(10) + 'Call')}\n\n\n-- Configuring incomplete\n{GIVING_UP}", CMAKE),
        (f"make: Entering\n{COMPILER}\nmake: *** [a.o] Error 1\n", COMPILER),
        (
            "error: invalid command 'bad_argument'\n" + "+ step\n" * 200 + "common.sh: line 9: sudo: command not found",
            "common.sh: line 9: sudo: command not found",
        ),
    ],
    ids=["compiler", "linker", "generator", "cmake", "make", "script"],
)
def test_the_first_real_error_is_shown_whole(log, cause):
    assert first_error(Log(io.BytesIO(log.encode()))) == cause


@pytest.mark.parametrize(
    "said",
    [
        "cc1plus: out of memory allocating 65536 bytes after a total of 3162112 bytes",
        "virtual memory exhausted: Cannot allocate memory",
        "/usr/bin/ld: final link failed: memory exhausted",
        "LLVM ERROR: out of memory",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "a.cpp(7): fatal error C1060: compiler is out of heap space",
        "MemoryError",
        "c++: fatal error: Terminated signal terminated program cc1plus",
        "clang++: error: unable to execute command: Killed",
        "collect2: fatal error: ld terminated with signal 9 [Killed]",
        "nvcc error   : 'cicc' died due to signal 9 (Kill signal)",
        '/opt/clang: line 3:   412 Killed                  "/usr/bin/clang" "$@"',
        "c++: fatal error: cannot execute 'cc1plus': vfork: Resource temporarily unavailable",
        "a.cpp:9:1: fatal error: error writing to /tmp/cc1.s: Disk quota exceeded",
        "a.cpp:1:10: fatal error: a.h: Input/output error",
        "OSError: [Errno 24] Too many open files: 'a.h'",
        "sccache: error: Server startup failed",
    ],
)
def test_a_fault_of_the_host_is_told_from_the_commits(said):
    def fault(text):
        return host_fault(Log(io.BytesIO(text.encode())))

    assert fault(job(f"{said}\n{COMPILER}")) == fault(f"+ make\n{said}\n{GIVING_UP}") == said
    quoted = f'{COMPILER}\n    7 |   TORCH_CHECK(false, "{said}");'
    assert fault(job(quoted)) is None
    assert fault(f"{said}\n{job(COMPILER)}") is None  # The build got over it.


def test_a_compiler_that_ends_without_a_word_was_killed():
    log = "[1/2] Building\nFAILED: a.cpp.o \nc++ -c a.cpp\nninja: build stopped: subcommand failed.\n"
    assert host_fault(Log(io.BytesIO(log.encode()))) == "FAILED: a.cpp.o"
    assert host_fault(Log(io.BytesIO(log.replace(".cpp.o", ".h").encode()))) is None


def steps(record):
    return [(step["kind"], step["outcome"]) for step in record["steps"]]


@pytest.mark.parametrize(
    ("damage", "failed"),
    [
        ("aten/src/ATen/Config.h", [("compile", "retried")]),
        (
            "torch/testing/_internal/generated/operators.py",
            [("compile", "passed"), ("install", "passed"), ("verify", "retried")],
        ),
    ],
)
@pytest.mark.slow
def test_a_damaged_tree_does_not_fail_the_commit(new_machine, upstream, damage, failed):
    machine = new_machine(upstream.path)
    imports = {"torch/__init__.py": ("__all__", "import torch.testing._internal.generated.operators\n\n__all__")}
    machine.run("build", "--engine=host", "--sha", upstream.commit(imports))
    (machine.home / "cache/builds/sample-host/tree" / damage).unlink()
    record = machine.inspect("build", "--engine=host", "--sha", upstream.commit())
    assert steps(record) == [*failed, ("compile", "passed"), ("install", "passed"), ("verify", "passed")]
    assert "repeated in an empty one" in record["notes"][-1]
    assert machine.inspect("report", "--fail-on-error")["conclusion"] == "success"


@pytest.mark.slow
def test_a_commit_fails_only_in_an_empty_tree_and_the_summary_has_the_cause(new_machine, upstream):
    machine = new_machine(upstream.path)
    sha = upstream.commit({BROKEN: "int x = y;\n"})
    assert steps(machine.inspect("build", "--engine=host", "--sha", sha, code=1))[-1:] == [("compile", "failed")]
    summary = machine.run("build", "--engine=host", "--sha", sha, code=1).stdout.partition("\nRecord: ")[2]
    assert steps(machine.records()[-1]) == [("compile", "retried"), ("compile", "failed")]
    assert ("FAILURE build" in summary, "nothing needed compiling" in summary) == (True, False)
    reason = machine.records()[-1]["reason"].splitlines()
    assert ("Broken.cpp:1:9: error" in reason[1], "int x = y;" in reason[2]) == (True, True)


def test_a_checkout_fetches_only_what_changed(upstream, sample, tmp_path):
    def objects():
        """With those that came twice: small fetches are told to keep their packs."""
        packs = (tmp_path / "source/.git").rglob("pack-*.pack")
        return sum(int.from_bytes(pack.read_bytes()[8:12]) for pack in packs)

    library = Upstream(tmp_path / "library")
    upstream.git("clone", "--quiet", sample.path, library.path)
    upstream.git("submodule", "--quiet", "add", f"file://{library.path}", "third_party/library")
    counts = []
    with pytest.MonkeyPatch.context() as patch:
        (tmp_path / "gitconfig").write_text("[fetch]\nunpackLimit = 1\n")
        patch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
        for number in range(2):
            library.commit({"version.txt": str(number)})
            upstream.git("submodule", "--quiet", "update", "--remote")
            check_out(tmp_path / "source", f"file://{upstream.path}", upstream.commit({"version.txt": str(number)}))
            counts.append(objects())
    assert counts[0] > 100
    assert counts[1] - counts[0] < 10
