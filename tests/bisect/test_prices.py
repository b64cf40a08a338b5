"""A compile is priced by what the kept tree would have to rebuild for it."""

import json
from dataclasses import replace

import pytest

from knobs import knob, native, other_python
from scripted import ScriptedMachine
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.commits.prices import Prices, Standing
from torchrepro.images.build_graph import BuildGraph
from torchrepro.images.compile import CompiledImage

NATIVE = "aten/src/ATen/native"
HEADER, SOURCE = f"{NATIVE}/Kernel.h", f"{NATIVE}/SoftMax.cpp"


def write_logs(build, seconds=7.0):
    """Leave what ninja would of 100 objects that all use HEADER. The first is of SOURCE."""
    sources = [SOURCE, *(f"{number}.cpp" for number in range(99))]
    jobs = (f"build {at}.o: CXX /pytorch/{source} | /pytorch/{HEADER}\n" for at, source in enumerate(sources))
    build.mkdir(parents=True, exist_ok=True)
    (build / "build.ninja").write_text("cmake_ninja_workdir = /pytorch/build/\n" + "".join(jobs))
    (build / ".ninja_log").write_text("".join(f"0\t{seconds * 1000:.0f}\t0\t{at}.o\t0\n" for at in range(100)))
    (build / ".ninja_deps").touch()


def prices_of(build, at_once=1):
    paths = [[], [SOURCE], [HEADER], [SOURCE], [], ["CMakeLists.txt"], [], ["CMakeLists.txt"]]
    return Prices(BuildGraph.read(build), paths, ["CMakeLists.txt" not in step for step in paths], at_once)


def test_a_price_is_a_fixed_part_and_the_objects_between_the_tree_and_the_commit(tmp_path):
    write_logs(tmp_path)

    def extra(standing, position, reverted=None, at_once=1):
        prices = prices_of(tmp_path, at_once)
        return round(prices.of(standing, position, reverted) - prices.of(Standing(0), 0), 1)

    assert [extra(Standing(4), position) for position in range(5)] == [100, 100, 1, 0, 0]
    assert [extra(Standing(4), position, at_once=4) for position in (1, 2)] == [25, 1]
    assert [extra(Standing(4), 4, reverted=2), extra(Standing(1), 4, reverted=2)] == [100, 1]
    assert extra(Standing(4, edited=frozenset([HEADER])), 4) == 100
    assert extra(Standing(4, cached=frozenset([0])), 1) == 1 + 9.9
    assert extra(Standing(4), 6) > 10  # It takes a wheel.


def test_a_hit_of_the_compiler_cache_does_not_make_an_object_cheap(tmp_path):
    write_logs(tmp_path, seconds=0.01)
    assert prices_of(tmp_path).of(Standing(4), 1) > 100


def test_prices_follow_the_tree_as_it_moves(scripted, probing, tmp_path):
    bisector = replace(scripted, machine=ScriptedMachine(tmp_path / "machine", scripted.upstream.path))
    bisector.machine.env["MAX_JOBS"] = "1"
    edit = {SOURCE: ("#include", "// A comment.\n#include")}
    commits = bisector.history(edit, {HEADER: ("#pragma", "// A comment.\n#pragma")}, edit, edit | native("a"))
    builds = bisector.machine.home / "cache/builds/sample-host"
    later = bisector.upstream.commit(other_python())
    for sha in (commits[-1], later):
        bisector.build(sha)

    def costs(prober):
        return [prober.cost(Point(at, at, built_like=4)) for at in (1, 2, 3)]

    def act(prober):
        assert costs(prober) == [CompiledImage.cost] * 3
        write_logs(builds / "tree/build")
        far, near, nearest = costs(prober)
        assert (far - near, near - nearest) == pytest.approx((99, 0))
        prober.run(Point(0, 0, built_like=4))
        near, far, _ = costs(prober)
        assert far - near == pytest.approx(99)
        past = json.loads((builds / "cache/builds.json").read_text())
        (builds / "cache/builds.json").write_text(json.dumps([*past, past[-1] | {"key": "another toolchain's"}]))
        assert costs(prober) == [CompiledImage.cost] * 3

    probing(bisector, commits, knob("a"), act)
