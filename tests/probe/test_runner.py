"""What `ProbeRunner` does beside running a step: layers, and the numbers of real runs."""

from contextlib import contextmanager

import pytest

from direct import context_of
from knobs import knob_file
from torchrepro.bisect.questions import choose
from torchrepro.engine.base import Image
from torchrepro.images.under_test import image_under_test
from torchrepro.model.plan import Plan
from torchrepro.options.runs import BisectOptions, CaseOptions
from torchrepro.probe.probe import Check, Layer, LayeredImage, Probe
from torchrepro.probe.runner import ProbeRunner
from torchrepro.testing.start import start_record


def test_each_image_is_made_once_on_top_of_the_one_below():
    laid = []

    def layer(kind, name):
        def lay(base):
            laid.append(name)
            return None if name == "gone" else Image(f"{base.id}/{name}")

        return Layer(kind, name, lay)

    runner, plain = ProbeRunner(recorder=None), LayeredImage(Image("base"))
    python = plain.with_layer(layer("python", "c1"))
    swapped, impossible = (python.with_layer(layer("packages", name)) for name in ("old", "gone"))
    assert (runner.has_made(plain), runner.has_made(swapped)) == (True, False)
    made = [runner.make_image(image) for image in (swapped, python, impossible, swapped, impossible)]
    assert made == [Image("base/c1/old"), Image("base/c1"), None, Image("base/c1/old"), None]
    assert (laid, runner.has_made(swapped), runner.has_made(impossible)) == (["c1", "old", "gone"], True, False)


@contextmanager
def measuring(machine, sha, engine):
    """Yield a function that runs one test or command on the commit's image, and returns its number."""
    with context_of(machine, engine=engine, sha=sha) as context:
        image = image_under_test(context)
        recorder = start_record(context, "bisect", Plan(()), image, purpose="bisect")

        def measure(metric, test=(), command=None):
            options = BisectOptions(bad=sha, command=command)
            _, (question,) = choose(context, None, "cpu", CaseOptions(test=test), options)
            recorder.pin(question.inputs)
            check = Check(question.target, question.target.narrowest_scope, metric)
            return ProbeRunner(recorder).run(Probe(check, LayeredImage(context.engine.find(image.runnable)))).number

        yield measure


def test_a_tests_own_time_leaves_out_its_import(host):
    body = "time.sleep(1)\ndef test_it(self): time.sleep(0.1); print('cost: 7')"
    sha = host.history({"test/test_slow.py": knob_file(body).replace("import os,", "import time, os,")})[-1]
    host.build(sha)
    with measuring(host.machine, sha, "host") as measure:
        assert 0.1 <= measure("time", test=("test/test_slow.py::T::test_it",)) < 1
        assert measure(r"cost: (\d+)", test=("test/test_slow.py::T::test_it",)) == 7
        assert measure("time", command="sleep 0.3") >= 0.3


def test_the_memory_of_a_child_counts_in_a_container(podman, machine, sample):
    grows = "python -c \"import subprocess; subprocess.run(['python', '-c', 'b\\\"x\\\" * {}'])\"".format
    with measuring(machine, sample.nights[-2], "podman") as measure:
        small, large = (measure("memory", command=grows(size)) for size in (1, 2**26))
    assert large - small == pytest.approx(2**26, rel=0.3)
