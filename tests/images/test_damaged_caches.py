"""Whatever is in the cache folder may be empty, cut off or garbage, and is then made again."""

import shutil
from random import Random

import pytest

from lab import TORCHREPRO, Upstream, failed_ids
from records import write_run
from torchrepro.engine.host import HostEngine
from torchrepro.model.progress import Progress
from torchrepro.selection.index import Index
from torchrepro.selection.trees import WorkingTree
from torchrepro.upstream.checkout import check_out
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.state import Home

DAMAGES = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "garbage": lambda content: Random(0).randbytes(len(content)),
    "end lost": lambda content: content[: -len(content) // 8].ljust(len(content), b"\0"),
}


@pytest.fixture(params=DAMAGES)
def damage(request):
    def damage(*files):
        for file in files:
            content = file.read_bytes()
            file.unlink()  # git's objects are read-only, and may be links to another repository's.
            file.write_bytes(DAMAGES[request.param](content))

    return damage


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


@pytest.mark.slow
def test_commands_answer_as_before_when_every_cache_is_damaged(machine, sample, upstream, tmp_path, damage):
    cache, sha = machine.home / "cache", sample.nights[-1]
    archive = shutil.make_archive(tmp_path / "run", "zip", write_run(tmp_path / "elsewhere", {"a": "failed"}).path)

    def answers():
        tested = machine.test(
            sha, "--engine=host", "--build", "--src", upstream.path, "--native-edits=skip", "-i", "test_nn", code=1
        )
        return {
            "tested": (tested["counts"], tested["edited"], failed_ids(tested)),
            "selected": machine.inspect("select", "--engine=host", "--sha", sha, "--tier=delta")["ranked"],
            "on a tree": machine.inspect("select", "--tier=delta", "--tree", upstream.path, "--changed=torch/_C.py"),
            "triaged": machine.inspect("triage", archive)["new"],
        }

    before = answers()
    assert {"builds", "contents", "fetched", "host", "index", "mirrors"} <= {path.name for path in cache.iterdir()}
    # The roots are the host engine's images themselves, as podman's store is podman's.
    damage(*(file for file in files_in(cache) if not file.is_relative_to(cache / "host/roots")))
    machine.call(*TORCHREPRO, "gc", "--dry-run")
    assert answers() == before


@pytest.mark.slow
@pytest.mark.parametrize("has_ref", [False, True], ids=["by id", "by name"])
def test_a_host_image_that_lost_one_of_its_entries_is_built_again(machine, sample, has_ref):
    build = ("build", "--engine=host", "--sha", sample.nights[-1])
    image = machine.inspect(*build)["image"]
    lost = HostEngine(machine.home / "cache/host", None)._entry(image["ref" if has_ref else "id"])
    lost.write_bytes(b'{"id": "\xff')
    assert machine.inspect(*build)["image"]["id"] != image["id"]


def each_file_damaged(folder, damage, files):
    """Puts the folder back as it was between one file and the next."""
    whole = shutil.copytree(folder, folder.with_name("whole"), symlinks=True)
    for file in files:
        shutil.rmtree(folder)
        shutil.copytree(whole, folder, symlinks=True)
        damage(file)
        yield file.relative_to(folder)


def test_a_mirror_with_any_one_file_damaged_is_fetched_again(sample, tmp_path, damage):
    # git would take the repository around the cache for the one that it cannot read.
    around = Upstream(tmp_path)
    around.git("init", "--quiet")
    home = Home(tmp_path / "state", tmp_path / "cache")

    def answers():
        mirror = Mirror(str(sample.path), home, Progress())
        old, new = (mirror.resolve(night) for night in sample.nights[-2:])
        return mirror.contents(mirror.diff(old, new)), mirror.log(new), mirror.nightlies(), mirror.resolve("main")

    before = answers()
    for file in each_file_damaged(home.cache, damage, files_in(home.cache)):
        assert answers() == before, file
    assert around.git("for-each-ref") == ""


def test_a_checkout_with_any_one_file_damaged_is_made_again(tmp_path, damage):
    upstream, around = Upstream(tmp_path / "upstream"), Upstream(tmp_path / "around")
    for repository in (upstream, around):
        repository.path.mkdir()
        repository.git("init", "--quiet")
    own = around.commit({"mine.txt": "mine"})
    first, second = (upstream.commit({"same.txt": "the same", "new.txt": text}) for text in ("first", "second"))
    folder = around.path / "source"
    for sha in (second, first):
        check_out(folder, str(upstream.path), sha)
    for file in each_file_damaged(folder, damage, files_in(folder)):
        check_out(folder, str(upstream.path), second)
        assert {path.name: path.read_text() for path in folder.glob("*.txt")} == {
            "same.txt": "the same",
            "new.txt": "second",
        }, file
        assert (around.git("rev-parse", "HEAD"), around.git("remote")) == (own, ""), file


def test_an_index_with_any_one_file_damaged_is_made_again(upstream, tmp_path, damage):
    folder = tmp_path / "index"

    def answers():
        index = Index(WorkingTree(upstream.path, folder), folder, Progress())
        return index.summary(), dict(index.facts(index.tree.ids))

    before = answers()
    for file in each_file_damaged(folder, damage, files_in(folder)):
        assert answers() == before, file
