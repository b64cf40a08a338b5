import re
from pathlib import Path

import pytest

NATIVE = "aten/src/ATen/native"


def compiled(output):
    return re.findall(r"Building CXX object \S+/(\w+)\.cpp\.o", output)


def evaluate(checkout, expression):
    return checkout.run("python", "-c", f"import torch; print({expression})", cwd="test").stdout.strip()


def test_the_wheel_names_its_commit_and_the_checkout_stays_clean(sample, checkout):
    commit = sample.nights[-2]
    assert evaluate(checkout, "torch.__version__, torch.version.git_version") == f"2.14.0a0+git{commit[:7]} {commit}"
    checkout.run_test("-i", "test_torch")
    assert checkout.git("status", "--porcelain") == ""


def test_a_new_module_is_packed_without_a_compile(checkout):
    (checkout.path / "torch/utils/extra.py").write_text("")
    assert compiled(checkout.install()) == []
    assert (checkout.site / "torch/utils/extra.py").exists()


def test_sources_are_listed_only_when_it_configures(checkout):
    source, header = checkout.path / NATIVE / "Probe.cpp", checkout.path / NATIVE / "Probe.h"
    source.write_text('#include "Probe.h"\nextern "C" int probe() { return ANSWER; }\n')
    header.write_text("#define ANSWER 1\n")
    assert compiled(checkout.install()) == []
    (checkout.path / "build/CMakeCache.txt").unlink()
    assert compiled(checkout.install()) == ["Probe"]
    header.write_text("#define ANSWER 2\n")
    assert compiled(checkout.install()) == ["Probe"]
    assert evaluate(checkout, "torch._C._library.probe()") == "2"


@pytest.mark.parametrize("generated", ["aten/src/ATen/Config.h", "torch/csrc/generated/c_shim.cpp"])
def test_files_generated_among_the_sources_do_not_come_back_by_themselves(checkout, generated):
    (checkout.path / generated).unlink()
    result = checkout.build()
    assert (result.returncode, f"{Path(generated).name}: No such file" in result.stdout) == (1, True)


def test_the_wheel_has_only_packages_and_keeps_what_was_once_staged(checkout):
    (checkout.path / "torch/loose").mkdir()
    (checkout.path / "torch/loose/impl.py").write_text("")
    (checkout.path / "torch/utils/data.py").unlink()
    checkout.install()
    assert not (checkout.site / "torch/loose").exists()
    assert (checkout.site / "torch/utils/data.py").exists()


def test_compiles_go_through_the_launcher(checkout):
    (checkout.path / NATIVE / "SoftMax.cpp").touch()
    (checkout.path / "launch.sh").write_text('echo "launched $1"; exec "$@"')
    assert "launched c++" in checkout.install(CMAKE_CXX_COMPILER_LAUNCHER="sh launch.sh")


def test_a_compile_error_fails_every_time_and_leaves_no_wheel(checkout):
    (checkout.path / NATIVE / "SoftMax.cpp").write_text("not C++")
    for _ in range(2):
        result = checkout.build()
        assert result.returncode == 1
        assert "error:" in result.stdout
    assert not list(checkout.path.glob("dist/*"))
