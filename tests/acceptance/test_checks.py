from types import SimpleNamespace

from acceptance.history import make_history
from torchrepro.model.testnames import parse_pasted_test
from torchrepro.upstream.mirror import Mirror
from torchrepro.upstream.testsearch import find_test
from torchrepro.upstream.testsource import SourceTree
from torchrepro.util.state import Home

SHARES = "return _from_dlpack(dlpack)"
SCRIPT = """import json, os, time
import torch
from shapes import make

started = time.time()
original = make(json.load(open("data/sizes.json")), getattr(torch, os.environ["DTYPE"]))
view = torch.from_dlpack(original)
view[0] = 7
print(torch.__version__, "took", time.time() - started)
torch.testing.assert_close(original, view)
"""
FILES = {
    "repro.py": SCRIPT,
    "shapes.py": "import torch\ndef make(sizes, dtype): return torch.rand(sizes, dtype=dtype)\n",
    "data/sizes.json": "[3, 4]",
}
NAMES = {
    "DISABLED test_out_add_cuda_float32 (__main__.TestCommonCUDA)": (
        "test_ops.py::TestCommonCUDA::test_out_add_cuda_float32"
    ),
    "test_dlpack_shared_storage": "test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu",
    "python test/jit/test_list_dict.py TestList.test_in_check": "test_jit.py::TestList::test_in_check",
    "test_conv_backward_cpu (__main__.CpuTests)": "inductor/test_torchinductor.py::CpuTests::test_conv_backward_cpu",
    "python test/test_nn.py -k TestNN.test_Conv2d": "test_nn.py::TestNN::test_Conv2d",
    "TestDCE.test_simple": "test_fx.py::TestDCE::test_simple",
}


def test_a_scripts_regression_is_found(run_command, pytorch, tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    history = make_history(
        pytorch, tmp_path / "upstream", 12, {7: ("torch/utils/dlpack.py", SHARES, f"{SHARES}.clone()")}
    )
    check = ("--script=repro.py", "--file=shapes.py", "--file=data", "--env=DTYPE=float64")
    found = run_command("bisect", *history.options(), *check, "--no-confirm")
    print(f"{found['probes']} runs")
    (result,) = found["results"]
    assert (result["verdict"], result["commits"], found["compiles"]) == ("suspect", [history.shas[7]], 0)
    assert "AssertionError: Tensor-likes are not close!" in result["message"]


def test_names_are_found_in_the_real_tree(pytorch, tmp_path):
    mirror = Mirror(str(pytorch.upstream), Home(tmp_path, tmp_path), SimpleNamespace(say=print))
    trees = [SourceTree(mirror, mirror.resolve(pytorch.sha))]
    found = {text: find_test(parse_pasted_test(text), trees, lambda: ["cpu"]) for text in NAMES}
    assert found == {text: f"test/{test}" for text, test in NAMES.items()}
