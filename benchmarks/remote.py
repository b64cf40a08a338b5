"""What --on adds to a command, and what --src sends, through a real sshd on loopback."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Measurement
from tests.acceptance import real_pytorch
from tests.support.ssh_server import HOST, plain_path, serve_ssh

_EDITED = "torch/nn/functional.py"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--real-pytorch", action="store_true", help="measure --src and shared_import on real PyTorch")


def measure(bench: Bench) -> Iterator[Measurement]:
    test = (*TORCHREPRO, "test", "--category", "cpu", *bench.sample, "-i", "test_torch")
    with serve_ssh(bench.scratch / "ssh") as server:
        server.log_in_with(bench.env | {"HOME": bench.env.get("HOME", "/"), "PATH": plain_path()})
        log = bench.scratch / "ssh.log"
        laptop = ("env", f"TORCHREPRO_HOME={bench.scratch / 'laptop'}", f"TORCHREPRO_SSH={server.command} -v -E {log}")

        def megabytes_sent() -> float:
            """By ssh's own count, for its last connection."""
            return int(re.findall(r"Transferred: sent (\d+)", log.read_text())[-1]) / 1e6

        remote = partial(bench.cost, *laptop, *test, "--on", HOST)
        first = remote()
        yield Measurement("The first --on sends", megabytes_sent(), None, "MB", f"{first.seconds:.1f} s, with the test")
        through_ssh, on_the_box = bench.compare(remote, partial(bench.cost, *test), rounds=9)
        basis = through_ssh.against(on_the_box, "the same test on the box")
        yield Measurement("A warm --on adds", through_ssh.seconds - on_the_box.seconds, 1, "s", basis)

        if not bench.options.real_pytorch:
            print("Skipping --src: it needs --real-pytorch.", file=sys.stderr)
            return
        pytorch, source = real_pytorch.prepare(), bench.scratch / "pytorch"
        bench.output("git", "clone", "--quiet", pytorch.upstream, source)
        with (source / _EDITED).open("a") as file:
            file.write("# An edit.\n")
        where = ("--platform=cpu", "--registry=none", "--image", pytorch.image, "--src", source, "--on", HOST)
        one_case = ("--category=cpu", "-i", "test_dlpack", "-k", "test_dlpack_export_requires_grad", "--json")
        record = json.loads(bench.output(*laptop, *TORCHREPRO, "test", *where, *one_case))
        if _EDITED not in record["edited"]:  # The image's torch also has conda-forge's patches.
            raise BrokenBenchmark(f"The run lacked the edit of {_EDITED}.")
        whole = sum(path.stat().st_size for path in source.rglob("*") if path.is_file() and ".git" not in path.parts)
        basis = f"{len(record['edited'])} files differ from the image's, in a tree of {whole / 1e6:.0f} MB"
        yield Measurement("--src with one edit sends", megabytes_sent(), 1, "MB", basis)
