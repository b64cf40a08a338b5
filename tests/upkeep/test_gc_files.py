import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from records import write_run
from torchrepro.engine.folder_store import FolderImage
from torchrepro.engine.host import HostEngine
from torchrepro.engine.lease import Lease
from torchrepro.upkeep.gc import Item, choose
from torchrepro.upkeep.holds import OF_ANSWERS, hold, release
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import lock_for, make_marked

EVERYTHING = ("--max-size", "1b")
KEY, RUN = "0123456789abcdef", "20260101-000000-0123abcd"
TREE, MIRROR = "builds/sample-podman", f"mirrors/{KEY}"
# Other people's files, many with a name or a place that could be ours.
FOREIGN = f"""
    cache/huggingface/hub/model.bin cache/builds/llvm/a.o cache/builds/llvm-host/tree/a.o cache/{TREE}/notes.txt
    cache/mirrors/{"f" * 16}/objects/a cache/contents/{"f" * 64} cache/history/browser.sqlite cache/index/summary-2026
    cache/fetched/artifact-model-1/weights cache/merged/{"f" * 24}/weights cache/remote/{KEY}/a cache/ca/{KEY}/ca.pem
    cache/suites/my-own/data cache/host/roots/a/b cache/host/images/cat.json cache/fetched/.trash-can/a
    reports/review.pdf reports/{RUN}/review.pdf runs/2026-05-01-resnet/run.json runs/.trash-oldstuff/a
    runs/{RUN}/run.json answers/exam.json answers/{RUN}.json bisect/a.jsonl pending/2026-orders/a holds/legal.json
    attachments/a.pdf remote-jobs/a/pid receipts/taxi.json live/stream/a.mp4 live/20260501/a.mp4
""".split()


def write(path, content=b"Not torchrepro's."):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def age(path, days):
    for entry in (path, *path.rglob("*")):
        os.utime(entry, (time.time() - days * 86400,) * 2, follow_symlinks=False)
    return path


def cache(machine, name, days_ago, *files, size=10):
    path = machine.state.cache / name
    for file in files or ["file"]:
        write(path / file, bytes(size))
    return age(path, days_ago)


def build_tree(machine, days_ago, size=10):
    write(machine.state.cache / f"{TREE}.lock", b"")
    return cache(machine, TREE, days_ago, "tree/a.o", "cache/a", size=size)


def mirror(machine, days_ago):
    write(machine.state.cache / f"{MIRROR}.lock", b"")
    return cache(machine, MIRROR, days_ago, "objects/a")


def run_with_logs(machine, statuses):
    run = write_run(machine.state.runs, statuses)
    for path in (run.log(0), run.reports(0) / "test_x.xml", run.path / "report/report.html"):
        write(path)
    return run


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_what_is_over_thirty_days_old_goes_even_without_podman(bare):
    tree, touched, run = build_tree(bare, 40, 2**19), mirror(bare, 29), bare.add_run(40)
    (tree / "tree/link").symlink_to(run.path)
    make_marked(bare.state.cache / "suites/any")
    write(bare.home / "reports" / RUN / "report.html")
    gone = [age(path, 40) for path in (tree, bare.state.cache / "suites/any", bare.home / "reports" / RUN)]
    done = bare.tool("gc", "--dry-run")
    assert "Would free 1.0 MiB" in done.stdout and "podman is not installed" in done.stderr
    assert all(path.exists() for path in gone)
    assert bare.gc() == {TREE, "suites/any", f"reports/{RUN}"}
    assert not any(path.exists() for path in gone) and (run.path / "run.json").exists() and touched.exists()
    assert not list(bare.home.rglob(".trash-*"))


@pytest.mark.parametrize("asked", [(), ("--results",)])
def test_other_people_s_files_stay(bare, asked):
    tree, run = build_tree(bare, 400), run_with_logs(bare, {"a": "passed"})
    theirs = [write(bare.home / name) for name in FOREIGN]
    theirs += [write(run.path / folder / "notes.txt") for folder in ("", "logs", "reports", "report", "inputs")]
    theirs.append(write(bare.state.runs / f"{run.record.id}-copy/run.json", (run.path / "run.json").read_bytes()))
    theirs.append(write(bare.path / "elsewhere/objects/a"))
    write(bare.state.cache / f"{MIRROR}.lock")
    (bare.state.cache / MIRROR).symlink_to(bare.path / "elsewhere")
    age(bare.home, 400)
    assert bare.gc(*EVERYTHING, *asked) == {TREE, run.record.id}
    assert [path for path in theirs if not path.exists()] == []
    assert files_in(tree) == {"notes.txt"} and not run.log(0).exists()


def test_what_was_learnt_of_an_image_or_a_wheel_goes(bare):
    names = {f"contents/{'a' * 64}-{kind}" for kind in ("files", "packages", "tags", "exported")}
    for name in names:
        age(write(bare.state.cache / name, b"{}"), 40)
    assert bare.gc() == names


def test_results_and_answers_go_only_when_they_are_asked_for(bare):
    run = run_with_logs(bare, {"a": "failed"})
    answer = write(bare.home / f"answers/{run.record.id}.json", b'{"format": 1, "run": "%s"}' % run.record.id.encode())
    assert "which only --results removes" in bare.tool("gc", *EVERYTHING).stdout
    assert files_in(run.path) == {"run.json", "results.jsonl"} and answer.exists()
    assert bare.gc("--results") == set()
    bare.gc(*EVERYTHING, "--results")
    assert not run.path.exists() and not answer.exists()


def test_the_log_of_a_test_that_was_cut_off_stays_as_it_alone_names_the_failure(bare):
    run = run_with_logs(bare, {})
    run.record.steps[0], run.record.conclusion = replace(run.record.steps[0], outcome="cancelled"), Conclusion.CANCELLED
    run.save()
    bare.gc(*EVERYTHING)
    assert run.log(0).exists() and (run.reports(0) / "test_x.xml").exists()


@pytest.mark.slow
def test_an_old_failure_is_still_old_once_all_else_has_gone(bare, sample, upstream):
    red = sample.nights[-1]
    bare.upstream, bare.env["PATH"] = upstream.path, f"{bare.path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    bare.program("podman", "exit 127")
    upstream.git("checkout", "--quiet", "-B", "main", red)
    for sha in (red, upstream.commit()):
        bare.run("nightly", "--engine=host", "--categories=cpu", "--sha", sha, code=1)

    def answers():
        triage, report = bare.inspect("triage"), bare.inspect("report", code=None)
        tracebacks = bare.run("logs").stdout.count("Traceback")
        return triage, report["conclusion"], bare.inspect("history"), bool(tracebacks)

    before = answers()
    assert red[:7] in str(before[0]["still_failing"])
    time.sleep(1)
    bare.gc("--older-than", "1s")
    assert {name for name in files_in(bare.state.cache) if not name.endswith(".lock")} == set()
    assert not list(bare.home.glob("runs/*/logs"))
    assert answers() == before


def test_max_size_takes_the_oldest_until_the_rest_fits(bare):
    for name, days in (("b", 50), ("a", 40), ("c", 60)):
        make_marked(bare.state.cache / "suites" / name)
        cache(bare, f"suites/{name}", days, size=2**20)
    assert bare.gc("--max-size", "2.5m") == {"suites/c"}


def test_a_command_on_another_host_can_be_attached_to_for_thirty_days(bare):
    for number, days in enumerate((31, 29)):
        cache(bare, f"../remote-jobs/{RUN[:-1]}{number}", days, "pid")
        age(write(bare.home / f"attachments/{KEY}-{number}.json", b'{"job":"%s"}' % RUN.encode()), days)
    assert bare.gc(*EVERYTHING) == {f"remote-jobs/{RUN[:-1]}0", f"attachments/{KEY}-0.json"}


def test_what_jobs_and_bisects_use_stays_until_they_end(bare):
    tree, _ = build_tree(bare, 40), mirror(bare, 40)
    source, probe = bare.add_run(42).record, bare.add_run(41, purpose="bisect").record
    running = bare.add_run(40, conclusion=Conclusion.RUNNING, replay_of=source.id).record
    lease = Lease(bare.state)
    lease.note_run(running.id)
    hold(bare.state, "search", [])
    assert bare.gc(*EVERYTHING, "--results") == set()
    release(bare.state, "search")
    with lock_for(tree):
        assert bare.gc("--results") == {probe.id}
    lease.release()
    assert bare.gc("--results") == {source.id, running.id, TREE, MIRROR}


def test_a_damaged_hold_stops_gc(bare):
    run = bare.add_run(40)
    hold(bare.state, "search", [])
    (bare.home / "holds" / "search.json").write_text('["ab')
    assert "search.json is damaged" in bare.tool("gc", "--results", code=2).stderr
    assert run.path.exists()


def test_host_engine_images_go_unless_a_held_one_rests_on_them(bare):
    engine = HostEngine(bare.state.cache / "host", None)
    for digit, layers in (("1", ["tools"]), ("2", ["held", "tools"]), ("3", ["idle", "tools"])):
        cache(bare, f"host/roots/{layers[0]}", 40)
        engine._store(FolderImage(digit * 64, layers, {}))
    hold(bare.state, "search", ["2" * 64])
    bare.gc()
    assert sorted(root.name for root in (engine.folder / "roots").iterdir()) == ["held", "tools"]
    release(bare.state, "search")
    bare.gc()
    assert not engine.images() and not list((engine.folder / "roots").iterdir())


def test_the_hold_of_answers_keeps_only_images_and_lapses(bare):
    engine, probe = HostEngine(bare.state.cache / "host", None), bare.add_run(40, purpose="bisect").record
    bare.add_run(0)
    cache(bare, "host/roots/held", 40)
    engine._store(FolderImage("1" * 64, ["held"], {}))
    hold(bare.state, OF_ANSWERS + KEY, ["1" * 64])
    assert (bare.gc("--results"), len(engine.images())) == ({probe.id}, 1)
    os.utime(bare.home / "holds" / f"{OF_ANSWERS}{KEY}.json", (0, 0))
    bare.gc()
    assert not engine.images()


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.sets(st.integers(0, 7))), max_size=8), st.integers(1, 8))
def test_nothing_goes_before_what_rests_on_it(shapes, max_size):
    items = [
        Item("image", str(at), "", 1, used, "held" * kept, tuple(str(n) for n in needs if n < at))
        for at, (used, kept, needs) in enumerate(shapes)
    ]
    left = list(items)
    for item in choose(items, 10, 7, max_size):
        left.remove(item)
        assert not item.kept and not any(item.id in other.needs for other in left)
    assert len(left) <= max_size or all(i.kept or any(i.id in other.needs for other in left) for i in left)
