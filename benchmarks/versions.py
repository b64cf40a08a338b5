"""What a warm `run` adds to a script, and how many releases a search installs."""

import argparse
import json
import sys
import threading
import zipfile
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from math import log2
from pathlib import Path

from uv import find_uv_bin

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Measurement

_RELEASES = 40


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def add_options(parser: argparse._ArgumentGroup) -> None:
    parser.add_argument("--torch-wheel", type=Path, metavar="FILE", help="a real wheel for the warm run")


def _publish(folder: Path, minor: int) -> Path:
    version, file = f"2.{minor}.0", folder / f"torch-2.{minor}.0-py3-none-any.whl"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr("torch/__init__.py", f"minor = {minor}\n")
        wheel.writestr("torch/version.py", f"__version__ = {version!r}\n")
        wheel.writestr(
            f"torch-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        wheel.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"torch-{version}.dist-info/RECORD", "")
    return file


def _warm(bench: Bench, wheel: Path, options: tuple[str, ...]) -> Iterator[Measurement]:
    script, python = bench.scratch / "imports.py", bench.scratch / "ready/bin/python"
    script.write_text("import torch\n")
    bench.output(sys.executable, "-m", "venv", "--without-pip", bench.scratch / "ready")
    bench.output(find_uv_bin(), "pip", "install", "--no-cache", "--compile-bytecode", "--python", python, wheel)
    for engine in ("host", "podman"):
        run = partial(bench.cost, *TORCHREPRO, "run", script, "--torch", wheel, "--engine", engine, *options)
        run()
        ours, bare = bench.compare(run, partial(bench.cost, python, script), rounds=9)
        basis = ours.against(bare, "the script in a ready venv")
        yield Measurement(f"A warm run adds, under {engine}", ours.seconds - bare.seconds, 1, "s", basis)


def _installs(bench: Bench, options: tuple[str, ...]) -> Measurement:
    script, counts = bench.scratch / "repro.py", []
    ends = ("--good=2.0.0", f"--bad=2.{_RELEASES - 1}.0", "--engine=host", "--json")
    for first_bad in range(1, _RELEASES):
        script.write_text(f"import torch\nassert torch.minor < {first_bad}\n")
        (found,) = json.loads(bench.output(*TORCHREPRO, "bisect", "--script", script, *ends, *options))["results"]
        if found["bad_release"] != f"2.{first_bad}.0":
            raise BrokenBenchmark(f"The search named {found['bad_release']}, and not 2.{first_bad}.0.")
        counts.append(len(found["versions"]))
    basis = f"the most of {len(counts)} searches; the mean is {sum(counts) / len(counts):.1f}"
    return Measurement(f"Installed of {_RELEASES} releases", max(counts), round(log2(_RELEASES) + 3, 2), "", basis)


def measure(bench: Bench) -> Iterator[Measurement]:
    config, index = bench.scratch / "published", bench.scratch / "index"
    config.mkdir()
    (config / "published.yml").write_text("{releases: none, nights: none, packages: []}\n")
    options = ("--config-dir", str(config), "--upstream", str(config / "no-history"))
    small, *_ = [_publish(index / "torch", minor) for minor in range(_RELEASES)]
    yield from _warm(bench, bench.options.torch_wheel or small, options)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=str(index))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (config / "platforms").mkdir()
        settings = {"extends": "cpu-wheel", "pip_index": f"http://127.0.0.1:{server.server_port}"}
        (config / "platforms/cpu-wheel.yml").write_text(json.dumps(settings))
        yield _installs(bench, options)
        server.shutdown()
