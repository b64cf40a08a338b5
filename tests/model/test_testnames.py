"""What people paste for --test, against the ids of one run."""

from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrepro.cli.parser import parse_command
from torchrepro.model.testid import parse_test_id
from torchrepro.model.testnames import parse_pasted_test, read_name
from torchrepro.options.runs import CaseOptions
from torchrepro.repro.cases import with_ids
from torchrepro.util.errors import UsageError

HUD = "https://hud.pytorch.org"
PLAIN = "test/nn/test_f.py::TestC::test_a"
TYPED = "test/test_ops.py::TestOpsCUDA::test_out_add_cuda_float32"
IDS = [
    PLAIN,
    f"{PLAIN}_cuda",
    f"{PLAIN}bs",
    "test/nn/test_f.py::TestCD::test_twice",
    "test/test_g.py::TestCD::test_twice",
    "test/test_g.py::Outer::Inner::test_twice",
    TYPED,
    "test/test_ops.py::TestOpsCUDA::test_out_add_reduce_cuda_float32",
]


def meant(text):
    (line,) = parse_command(["repro", f"--test={text}"], Path("/"))[1]["test"]
    name = read_name(line)
    return name.only(line, *name.best_among(IDS), "here") if name.terms else name.id


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "nn/test_f::TestC::test_a",
        "python test/nn/test_f.py TestC.test_a",
        "python3.12 -bb ./test/nn/test_f.py -v TestC.test_a --repeat 3",
        "python test/nn/test_f.py -k TestC.test_a",
        "python test/nn/test_f.py -k test_a -v 2>&1 | tee test.log",
        "python test/nn/test_f.py test_a",
        "pytest test/nn/test_f.py -k 'TestC and test_a'",
        f"python -m pytest -x -p no:cacheprovider '{PLAIN}' -sv",
        "python -m unittest nn.test_f.TestC.test_a",
        "python test/run_test.py -i nn/test_f -k=test_a",
        "python test/run_test.py --include nn/test_f.TestC.test_a",
        "cd test && python -bb nn/test_f.py --use-pytest --pytest-single-test=nn/test_f.py::TestC::test_a",
        "-k TestC.test_a",
        "DISABLED test_a (__main__.TestC)",
        "test_a (__main__.TestC.test_a) ... FAIL",
        "ERROR [0.003s]: test_a (__main__.TestC.test_a)",
        "TestC.test_a",
        "TestC::test_a",
        "test_a",
        "FAILED [1.2s] nn/test_f.py::TestC::test_a - AssertionError: it's [1] - not [2]",
        "2026-08-21T07:30:01.1234567Z nn/test_f.py::TestC::test_a FAILED [0.1s] [ 50%]",
        f"FAILED CONSISTENTLY: {PLAIN}",
        f"/var/lib/test/workspace/{PLAIN}",
        r"C:\work\pytorch\test\nn\test_f.py::TestC::test_a",
        r"C:\Python\python.exe test\nn\test_f.py TestC.test_a",
        "python /home/me/pytorch/test/nn/test_f.py TestC.test_a",
        f'{HUD}/failure?failureCaptures=["{PLAIN}"]',
        f'{HUD}/failure?name=pull / test (default, 1, 5)&failureCaptures=["nn/test_f.py::TestC::test_a"]&jobName=x',
        f"{HUD}/failure?name=pull%20%2F%20test&jobName=undefined&failureCaptures=%5B%22{quote(PLAIN, '')}%22%5D",
        f"[more like this]({HUD}/failure?failureCaptures=%5B%22test_a%22%2C%22__main__.TestC%22%5D)",
        f"{HUD}/failure?failureCaptures={quote(PLAIN)}&name=pull",
        f"{HUD}/failure/{quote(PLAIN, '')}",
        f"{HUD}/flakytest?name=test_a&suite=TestC&limit=100",
        "`$ python test/nn/test_f.py TestC.test_a`",
        "```bash\n(base) me@box:~/pytorch$ python test/nn/test_f.py \\\n  TestC.test_a\n```",
        "To execute this test, run the following from the base repo dir:\n    A=1 python test/nn/test_f.py TestC.test_a"
        "\n\nThis message can be suppressed by setting PYTORCH_PRINT_REPRO_ON_FAILURE=0",
    ],
)
def test_every_usual_form_names_the_test(text):
    assert meant(text) == PLAIN


def test_a_link_keeps_the_parameters_of_its_test():
    assert meant(f'{HUD}/failure?failureCaptures=["{PLAIN}[a+b&c]"]&name=pull') == f"{PLAIN}[a+b&c]"


def test_a_device_a_dtype_or_a_part_may_be_left_out_if_one_test_fits():
    assert read_name("DISABLED test_a (__main__.TestC)").terms == ("TestC", "test_a")
    assert {meant(text) for text in ("TestOps.test_out_add", "test_out_add_cuda", "-k add_cuda")} == {TYPED}
    assert meant("test_twice (test_g.TestCD)") == "test/test_g.py::TestCD::test_twice"
    assert meant("test_twice (__main__.Outer.Inner)") == "test/test_g.py::Outer::Inner::test_twice"
    with pytest.raises(UsageError, match=r"several tests here:\n.*test_f.py::TestCD.*\n.*test_g.py::TestCD"):
        meant("TestCD.test_twice")
    with pytest.raises(UsageError, match=r"names no test here. These come nearest:\n.*test_abs"):
        meant("TestC.test_ab")


@pytest.mark.parametrize(
    "text",
    ["test_nn", "./test/test_nn.py", "f.py::C::test_a[x - y]", "f::C::test_size_(2, 3)", "suite/a b.py::c[d] - e"],
)
def test_an_id_means_what_it_always_did(text):
    assert read_name(parse_pasted_test(text)).id == parse_test_id(text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "expected a test"),
        ("what a day", "expected a test"),
        ("python -v", "expected a test"),
        ("pytest test/a.py test/b.py", "more than one test"),
        ("pytest test/a.py -k 'a or b'", "joined by"),
        ("python 'test/a.py", "quotation"),
        ("PATH=/x python test/a.py", "PATH cannot be set"),
        ("A=1; python test/a.py", "after its start"),
        ("python A=1 test/a.py -k a", "after its start"),
        ("export A=$(id); python test/a.py", "give the variable with --env"),
        (f"{HUD}/failure?name=pull", "names no test"),
        (f"{HUD}/failure?failureCaptures=[{PLAIN}]", "single quotes"),
        (f'{HUD}/failure?failureCaptures=["RuntimeError: no kernel"]', "expected a test"),
        (f'{HUD}/failure?failureCaptures=["{PLAIN}", "{TYPED}"]', "more than one test"),
        ("a=" * 6000, "at most 10,000"),
    ],
)
def test_other_text_is_refused(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        meant(text)


@given(st.lists(st.sampled_from([*" .:/\\'`$=(-", "python ", "test_a", "C", "f.py", "::", " -k ", "A=1 ", " -i "])))
def test_whatever_is_accepted_can_be_read_again(pieces):
    try:
        tests = parse_command(["repro", f"--test={''.join(pieces)}"], Path("/"))[1]["test"]
    except UsageError:
        return
    name = read_name(tests[0])
    assert name.id or name.terms


@pytest.mark.parametrize(
    "text",
    [
        "export PYTORCH_TEST_WITH_DYNAMO=1\npython test/f.py C.test_a",
        "$ PYTORCH_TEST_WITH_DYNAMO=1\n$ python test/f.py C.test_a",
        "export PYTORCH_TEST_WITH_DYNAMO=1 && cd test && python f.py C.test_a",
        "2026-08-21T07:30:01.1234567Z     PYTORCH_TEST_WITH_DYNAMO=1 python test/f.py C.test_a",
        "E       To execute this test, run the following from the base repo dir:\nE\n"
        "E           PYTORCH_TEST_WITH_DYNAMO=1 python test/f.py C.test_a",
        "[rank1]: To execute this test, run the following from the base repo dir:"
        "     PYTORCH_TEST_WITH_DYNAMO=1 python test/f.py C.test_a",
        "python test/run_test.py --dynamo -i f.C.test_a",
    ],
)
def test_no_pasted_variable_is_lost(text):
    arguments = parse_command(["repro", "--test", text], Path("/"))[1]
    assert (arguments["env"], arguments["test"]) == (("PYTORCH_TEST_WITH_DYNAMO=1",), ("test/f.py::C::test_a",))


def test_an_id_that_a_run_lacks_gains_only_a_device():
    steps = [SimpleNamespace(file=test.partition("::")[0], kind="tests") for test in IDS]
    cases = [SimpleNamespace(id=test) for test in (*IDS, f"{PLAIN}ny_bool")]
    run = SimpleNamespace(record=SimpleNamespace(steps=steps), results=lambda: cases)
    kept = (PLAIN, f"{PLAIN}ny", "test/test_ops.py::TestOpsCUDA")
    wanted = CaseOptions(test=("test/test_ops.py::TestOps::test_out_add", *kept))
    assert with_ids(wanted, [run]).test == (TYPED, *kept)


SUITE = [
    "suite/ops/test_ops.py::test_a",
    "suite/ops/test_ops.py::test_b[1]",
    "suite/more/ops/test_ops.py::test_a",
    "suite/test/test_x.py::C::test_c",
    "suite/lib/test/test_y.py::test_d",
    "suite/ops/v1.2/test_z.py::test_e",
    "suite/ops/add/run.json::add::cpu",
]


def in_suite(text):
    steps = [SimpleNamespace(file=f"suite/{path}", kind="tests") for path in ("ops", "more", "test", "lib")]
    cases = [SimpleNamespace(id=test) for test in SUITE]
    run = SimpleNamespace(record=SimpleNamespace(steps=steps), results=lambda: cases)
    return with_ids(CaseOptions(test=(parse_pasted_test(text),)), [run]).test[0]


@pytest.mark.parametrize("form", ["{}", "suite/{}", "python -m pytest -x '{}'", "FAILED {} - assert 0"])
def test_a_suites_test_goes_by_the_id_that_pytest_prints(form):
    assert [in_suite(form.format(test.removeprefix("suite/"))) for test in SUITE] == SUITE


def test_a_suites_test_goes_by_a_part_of_its_id():
    names = ("test_b", "ops/test_ops.py::test_b", "pytest ops/test_ops.py -k test_b")
    assert set(map(in_suite, names)) == {SUITE[1]}
    assert [in_suite(name) for name in ("ops", "ops/test_ops.py")] == ["suite/ops", "suite/ops/test_ops.py"]
    for text, complaint in {
        "test_ops.py::test_a": "several tests",
        "ops/test_ops.py::test_c": "names no test",
        "ops/test_opz.py::test_a": "names no file of the suite",
    }.items():
        with pytest.raises(UsageError, match=complaint):
            in_suite(text)


def test_leading_variables_mean_env_which_has_the_last_word():
    line = "$ A=1 B='x y' C=0 python test/f.py C.test_a"
    arguments = parse_command(["shell", "--env", "C=2", "last", "--test", line], Path("/"))[1]
    assert (arguments["env"], arguments["test"]) == (("A=1", "B=x y", "C=2"), ("test/f.py::C::test_a",))
    command = r'python -c "print(\"a;\")"'
    arguments = parse_command(["bisect", "--command", f"env A='1 2' {command}"], Path("/"))[1]
    assert (arguments["env"], arguments["command"]) == (("A=1 2",), command)
    with pytest.raises(UsageError, match="Two lines set A differently"):
        parse_command(["repro", "--test", line, "A=2 pytest test/g.py"], Path("/"))
