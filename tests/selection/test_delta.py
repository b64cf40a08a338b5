"""The delta tier on the sample, with a small C++ call graph added to it."""

import json
import sys

import pytest

from lab import TORCHREPRO, case_file
from records import write_run
from torchrepro.model.progress import Progress
from torchrepro.selection.index import Index
from torchrepro.selection.structure import operators_reached, opinfo_filters
from torchrepro.selection.trees import WorkingTree

NATIVE = "aten/src/ATen/native"
GRAPH = {
    f"{NATIVE}/cuda/Deep.cu": """
template <typename T> __global__ void deepest_kernel(T* out) { out[0] = 1; }
static void launch_deep(Tensor& out) { deepest_kernel<float><<<1, 1>>>(out.data()); }
int unrelated_helper() { return 7; }
REGISTER_DISPATCH(wobble_stub, &launch_deep)
""",
    f"{NATIVE}/Front.cpp": "TORCH_IMPL_FUNC(wobble_out)(const Tensor& self) { wobble_stub(kCUDA, self); }\n",
    f"{NATIVE}/ops/native_functions.yaml": (
        "- func: zigzag.out(Tensor self) -> Tensor\n  dispatch:\n    CPU, CUDA: wobble_out\n\n- func: other()\n"
    ),
    "torch/csrc/Bind.cpp": 'void init(Module m) {\n  m.def("_peek", &unrelated_helper);\n}\n',
    "torch/tools.py": "def peek():\n    return torch._C._peek()\n",
    "torch/testing/_internal/opinfos.py": "op_db = [OpInfo('nn.functional.zigzag'), OpInfo('other')]\n",
    "test/test_calls.py": case_file("def test_it(self): torch.zigzag(1)"),
    "test/test_every_operator.py": case_file("def test_it(self): op_db"),
}


@pytest.fixture
def select(new_machine, upstream):
    machine = new_machine(upstream.path)

    def select(*arguments, **options):
        return machine.inspect("select", "--tier=delta", "--dry-run", *arguments, **options)

    select.machine = machine
    return select


def test_callers_are_followed_through_stubs_dispatch_entries_and_bindings(upstream, tmp_path):
    upstream.commit(GRAPH)
    summary = Index(WorkingTree(upstream.path, tmp_path), tmp_path / "index", Progress()).summary()
    assert set(operators_reached(summary, ["deepest_kernel"], 3)) == {"zigzag"}
    assert not operators_reached(summary, ["deepest_kernel"], 2)
    assert {"_peek", "peek"} <= set(operators_reached(summary, ["unrelated_helper"], 0))
    assert list(opinfo_filters(summary, {"zigzag": 1.0})) == ["_nn_functional_zigzag_"]


def test_the_next_night_parses_only_what_changed(upstream, tmp_path):
    def parsed():
        index = Index(WorkingTree(upstream.path, tmp_path), tmp_path / "index", Progress())
        index.summary()
        return index.parsed

    assert parsed() > 30
    (upstream.path / "torch/new.py").write_text("x = 1\n")
    assert (parsed(), parsed()) == (1, 0)
    for file in (tmp_path / "index").glob("*"):
        file.write_bytes(b"damaged" * 100)
    assert parsed() > 30


def test_a_large_tree_is_ready_only_once_it_has_been_indexed(upstream, tmp_path, monkeypatch):
    index = Index(WorkingTree(upstream.path, tmp_path), tmp_path / "index", Progress())
    assert index.is_ready
    monkeypatch.setattr("torchrepro.selection.index._FEW_FILES", 10)
    assert not index.is_ready
    index.summary()
    assert index.is_ready


def test_a_changed_kernel_reaches_its_operators_tests_and_only_its_opinfo_cases(select, upstream):
    base = upstream.commit(GRAPH)
    sha = upstream.commit({f"{NATIVE}/cuda/Deep.cu": ("out[0] = 1", "out[0] = 2")})
    (select.machine.path / "seconds.json").write_text(
        json.dumps({"test_every_operator": 3000, "test_calls": 5, "test_nn": 5})
    )
    options = ("--sha", sha, "--base", base, "--durations=seconds.json")
    assert select(*options, "--passes=structural")["ranked"][0] == "test_calls"
    found = select(*options)
    assert found["keywords"]["cpu"] == {"test_every_operator": "_nn_functional_zigzag_"}
    assert found["categories"]["cpu"][:4] == ["test_torch", "test_autograd", "test_nn", "test_dataloader"]
    assert found["reasons"]["cpu"]["test_calls"] == f"calls operators reached from {NATIVE}/cuda/Deep.cu"
    both = upstream.commit({"torch/testing/_internal/opinfos.py": ("OpInfo('other')", "OpInfo('op_db'), op_db")})
    assert select(*options, "--sha", both)["keywords"]["cpu"] == {}
    lines = select.machine.run("test", "--category=cpu", "--dry-run", *options).stdout
    assert "-i test_every_operator --save-xml -k _nn_functional_zigzag_" in lines


def test_a_device_generic_test_reaches_sgpu_only_when_gpu_code_changed(select, upstream):
    upstream.commit({"test/test_generic.py": case_file("def test_it(self): instantiate_device_type_tests"), **GRAPH})

    def sgpu(path):
        return select("--tree", upstream.path, "--changed", path, "--changed=test/test_generic.py")["categories"][
            "sgpu"
        ]

    assert "test_generic" in sgpu(f"{NATIVE}/cuda/Deep.cu")
    assert "test_generic" not in sgpu(f"{NATIVE}/Front.cpp")


def test_renames_deletions_submodules_and_changed_tests(select, upstream):
    helper = {"test/helper.py": "A = 1\n", "test/test_user.py": case_file("def test_it(self): pass", "helper")}
    base = upstream.commit({"torch/zebra.py": "pass\n", "test/test_zebra.py": "", "test/test_gloo.py": "", **helper})
    upstream.git("mv", "torch/zebra.py", "torch/horse.py")
    upstream.git("update-index", "--add", "--cacheinfo", f"160000,{base},third_party/gloo")
    (upstream.path / "third_party/gloo").mkdir(parents=True)
    found = select("--sha", upstream.commit({"test/helper.py": "A = 2\n", "test/test_ops.py": None}), "--base", base)
    assert {"test_zebra", "test_gloo", "test_user"} <= set(found["ranked"][:4])
    assert found["reasons"]["cpu"]["test_user"] == "imports test/helper.py"
    assert "test_ops" not in found["ranked"]
    assert {"torch/zebra.py", "torch/horse.py", "third_party/gloo"} <= set(found["changed"])


@pytest.mark.parametrize("has_base", [True, False])
def test_with_nothing_to_go_by_the_full_tier_is_cut_at_the_budget(select, upstream, sample, has_base):
    base = upstream.commit({"test/test_quick.py": "", "test/test_slow.py": ""})
    ends = (
        ("--sha", upstream.commit({"README.md": "New words\n"}), "--base", base)
        if has_base
        else ("--sha", sample.nights[0])
    )
    (select.machine.path / "seconds.json").write_text('{"test_quick": 10, "test_slow": 9000, "test_ops": 500}')
    found = select(*ends, "--budget=1m", "--durations=seconds.json")
    assert (found["ranked"], found["categories"]["cpu"][4:]) == ([], ["test_quick"] * has_base)
    assert "test_ops" in found["left_out"]["cpu"]
    assert "full tier" in found["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--changed x", "go together"),
        ("--tree . --changed x", "lacks torch/"),
        ("--tree ../upstream --changed ../x", "outside"),
        ("--budget 120%", "share of the suite"),
        ("--tier full --base main", "applies to the delta tier"),
        ("--tier delta --durations bin/nvidia-smi", "not valid JSON"),
    ],
)
def test_a_wrong_request(select, arguments, message):
    assert message in select.machine.run("select", "--dry-run", *arguments.split(), code=2).stderr


def test_without_tree_sitter_the_heuristic_goes_on_and_says_so(select, upstream):
    hidden = "import sys; sys.modules['tree_sitter'] = None; from torchrepro.cli.main import script; script()"
    arguments = ("select", "--platform=sample", "--tree", upstream.path, "--changed=torch/autograd", "--json")
    done = select.machine.call(sys.executable, "-c", hidden, *arguments)
    assert "only the heuristic pass" in done.stderr
    assert done.json["ranked"][0] == "test_autograd"


def test_a_nightly_on_the_delta_tier_finds_the_planted_failures_with_no_critical_list(podman, machine, sample):
    machine.configure(nightly_tier="delta", categories={"cpu": {"critical": []}})
    run = machine.inspect("nightly", "--categories=cpu", code=1)["runs"][1]
    assert (run["tier"], {failure["id"] for failure in run["failures"]}) == ("delta", set(sample.culprits))


def test_triage_puts_the_culprit_among_its_suspects(machine, sample):
    test, culprit = next(iter(sample.culprits.items()))
    for sha, status in zip(sample.nights[-2:], ("passed", "failed"), strict=True):
        run = write_run(machine.home / "runs", {"a": status}, sha=sha)
        for name in ("run.json", "results.jsonl"):
            (run.path / name).write_text((run.path / name).read_text().replace("test/test_x.py::T::a", test))
    assert machine.inspect("triage")["new"][0]["suspects"][0] == culprit


def test_select_lists_each_fixed_tier_of_a_checkout(select, upstream):
    upstream.commit(GRAPH)

    def listed(tier):
        options = ("--platform=cuda", "--registry=none", "--upstream", upstream.path, "--sha=HEAD", "--tier", tier)
        return select.machine.call(*TORCHREPRO, "select", "--dry-run", "--json", *options).json["categories"]

    assert listed("critical")["inductor"] == [
        "inductor/test_torchinductor",
        "inductor/test_cpu_repro",
    ]
    assert "test_calls" in listed("full")["cpu"]
    assert "nn/test_init" in listed("sanity")["cpu"]


def test_select_runs_each_pass_alone_between_two_commits(select, upstream):
    old = upstream.commit(GRAPH)
    between = ("--base", old, "--sha", upstream.commit({f"{NATIVE}/cuda/Deep.cu": ("out[0] = 1", "out[0] = 2")}))
    assert select(*between, "--passes=structural")["ranked"][0] == "test_calls"
    assert select(*between, "--passes=structural", "--depth=1")["ranked"] == []
    assert select(*between, "--passes=heuristic")["changed"] == [f"{NATIVE}/cuda/Deep.cu"]
    both = select(*between, "--category=cpu")["categories"]
    assert (list(both), "test_calls" in both["cpu"]) == (["cpu"], True)
    assert "nope" in select(*between, "--base=nope", code=2)["reason"]


def test_last_nights_failures_and_changed_tests_are_outside_the_default_budget(select, upstream):
    base = upstream.commit({"test/test_x.py": ""})
    write_run(select.machine.home / "runs", {"a": "failed"}, sha=base)
    (select.machine.path / "seconds.json").write_text('{"test_x": 90000, "test_ops": 90000}')
    options = ("--sha", upstream.commit({"test/test_ops.py": ""}), "--base", base, "--durations=seconds.json")
    reasons = select(*options)["reasons"]
    assert (reasons["cpu"]["test_x"], reasons["cpu"]["test_ops"]) == ("failed in the last run", "changed")
    assert select(*options, "--budget=1h")["left_out"]["cpu"] == ["test_x", "test_ops"]
