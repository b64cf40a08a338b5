"""How a check ended, read from what real programs print."""

import subprocess
import sys

import pytest

from torchrepro.results.check_output import MAX_SHOWN, advice_for, did_not_start, last_error, shown

NOISE = """import os, random, sys, tempfile, uuid, warnings
for _ in range(random.randint(1, 9)): print(f"took {random.random():.3f}ms", flush=True)
print("2.14.0a0+git" + os.urandom(4).hex(), tempfile.mktemp(), uuid.uuid4(), flush=True)
if random.random() < 0.5: warnings.warn("old")
"""
IN_A_CHILD = "import subprocess; given = lambda line: open('in', 'w').write(line) and open('in')"


@pytest.fixture
def ending(tmp_path):
    def run(*argv, script=""):
        (tmp_path / "check").write_text(script)
        argv = [sys.executable if word == "python" else word for word in argv]
        done = subprocess.run(argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return done.stdout.strip(), 128 - done.returncode if done.returncode < 0 else done.returncode

    return run


def test_each_way_to_fail_has_one_signature_of_its_own(ending):
    ways = [
        "raise ValueError(f'off by {random.random()} in {tempfile.mktemp()}\\nat {os.getpid()}')",
        "raise ValueError('another')",
        "raise TypeError('another')",
        "raise RuntimeError('\\nUnknown builtin op')",
        "raise RuntimeError('\\nUndefined value')",
        "raise RuntimeError('failed to run the node ' * 9 + 'got a wrong shape')",
        "raise RuntimeError('failed to run the node ' * 9 + 'got a wrong dtype')",
        "import atexit; atexit.register(lambda: 1 / 0); raise KeyError('a')",
        "import atexit; atexit.register(lambda: 1 / 0); raise KeyError('b')",
        "import atexit; atexit.register(lambda: 1 / 0); sys.exit('Wrong sum')",
        f"{IN_A_CHILD}; subprocess.check_call([sys.executable, '-c', 'exec(input())'], stdin=given('os.a'))",
        f"{IN_A_CHILD}; subprocess.check_call([sys.executable, '-c', 'exec(input())'], stdin=given('sys.a'))",
        "import traceback\ntry: os.a\nexcept Exception: traceback.print_exc(); sys.exit(2)",
        "import traceback\ntry: os.a\nexcept Exception: traceback.print_exc(); sys.exit(3)",
        "assert not os",
        "assert not sys",
        "os.kill(os.getpid(), 11)",
        "os.abort()",
        "print('Mismatch in add'); print('done'); sys.exit(1)",
        "print('Mismatch in mul'); print('done'); sys.exit(1)",
        "sys.exit(1)",
        "sys.exit(255)",
    ]
    endings = [[ending("python", "check", script=NOISE + way) for _ in range(2)] for way in ways]
    signatures = [{last_error(*one).signature for one in own} for own in endings]
    assert [len(own) for own in signatures] == [1] * len(ways)
    assert len(set.union(*signatures)) == len(ways)
    assert not any(did_not_start(*one) for own in endings for one in own)


def test_a_progress_bar_changes_nothing_and_the_asserts_of_pytest_differ(ending):
    plain, after_a_bar = (ending("python", "-c", f"print(end={bar!r}); 1 / 0") for bar in ("", "50%|##  |"))
    assert last_error(*plain) == last_error(*after_a_bar)
    report = "    def test_it():\n>       assert {}\nE       assert 1 == 2\n\nt.py:2: AssertionError\n1 failed in 0.1s"
    assert last_error(report.format("a == b"), 1).signature == "AssertionError at assert a == b"


@pytest.mark.parametrize(
    ("argv", "script", "advice"),
    [
        ("python nowhere.py", "", "--script"),
        ("python -m nowhere", "", "--script"),
        ("sh nowhere.sh", "", "--script"),
        ("bash nowhere.sh", "", "--script"),
        ("sh check", "exec nowhere", "--script"),
        ("sh check", "echo starting; nowhere", "--script"),
        ("sh check", f"set -x; {sys.executable} nowhere.py", "--script"),
        ("sh check", "exec ./check", "cannot be executed"),
        ("python check", "def f(:\n", "cannot read"),
        ("python check", "if 1:\npass\n", "cannot read"),
        ("bash check", "if then\n", "cannot read"),
    ],
)
def test_a_check_that_did_not_start_gets_advice(ending, argv, script, advice):
    output, code = ending(*argv.split(), script=script)
    assert did_not_start(output, code)
    assert advice in advice_for(output)


@pytest.mark.parametrize(
    "script", ["exec('def f(:')", "import nowhere", "exit(127)", "open('nowhere')", "exit('load: cannot open it')"]
)
def test_a_check_that_started_owns_its_failure(ending, script):
    assert not did_not_start(*ending("python", "check", script=script))


def test_the_output_is_cut_to_its_end_and_the_last_error_comes_last():
    text = shown("ValueError: no\n" + "clean-up\n" * 1000 + "done", "ValueError: no")
    assert len(text) <= MAX_SHOWN
    assert text.startswith("...\nclean-up\n")
    assert text.endswith("done\nValueError: no")
    assert shown("a\nValueError: no", "ValueError: no") == "a\nValueError: no"
