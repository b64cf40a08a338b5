"""Runs are found in a registry whose list of tags is old and long, and whose index is not to be trusted."""

import time

import pytest

from lab import TORCHREPRO
from torchrepro.registry.tag_index import INDEX_TAG, IndexedRegistry

WORKFLOW = {"GITHUB_RUN_ID": "7", "GITHUB_WORKFLOW": "Nightly"}


@pytest.fixture
def runner(new_machine, sample, quay):
    """Makes a host with a state folder of its own."""

    def make(**env):
        machine = new_machine(sample.path, **quay.env, **env)
        machine.configure(registry=quay.own, categories={"cpu": {"critical": ["test_nn", "test_autograd"]}})
        return machine

    return make


@pytest.fixture
def registry(quay, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", quay.env["CONTAINERS_REGISTRIES_CONF"])
    return lambda: IndexedRegistry(quay.own, lambda: tmp_path, log_in=False)


def overwrite_index(registry, tmp_path, text):
    (tmp_path / "index").write_text(text)
    registry().push_file(tmp_path / "index", INDEX_TAG)


def test_jobs_hand_over_by_name_even_when_the_index_has_lost_them(runner, sample, quay, registry, tmp_path):
    sha, first, second = sample.nights[-2], runner(**WORKFLOW), runner(**WORKFLOW)
    plan = first.inspect("select", "--sha", sha, "--category=cpu", "--shards=2", "--push")["plans"]["cpu"]["id"]
    ids = []
    for machine, shard in ((second, "1/2"), (first, "2/2"), (second, "2/2")):  # The last is another attempt.
        overwrite_index(registry, tmp_path, "torchrepro tags")  # As another host would, at the same moment.
        ids.append(machine.test(sha, "--push", f"--plan={plan}", f"--shard={shard}")["id"])
    first.run("finish", "--push", "--category=cpu")  # Its older attempt must not hide the newer one.
    overwrite_index(registry, tmp_path, "torchrepro tags")
    listed = quay.pages_listed

    report = runner(**WORKFLOW)
    assert report.inspect("report", "actions-7", "--category=cpu", "--fail-on-error")["conclusion"] == "success"
    assert {folder.name.split("-cpu-")[1][:24] for folder in (report.home / "cache/fetched").glob("run-*/")} == {*ids}
    report.run("finish", "--push")
    assert [sum(run_id in tag for tag in registry().tags) for run_id in (plan, *ids)] == [1, 1, 1, 1]
    assert quay.pages_listed == listed


def test_the_list_is_asked_only_for_what_the_index_lacks_and_a_deleted_run_is_passed_over(
    runner, sample, quay, registry, tmp_path
):
    sha, nightly = sample.nights[-2], runner()
    quay.cache_seconds, quay.old_tags = 0, [f"old-{number}" for number in range(250)]
    older = nightly.test(sha, "--push", "--fresh")["id"]
    assert quay.pages_listed == 3
    newer = nightly.test(sha, "--push", "--fresh")["id"]
    assert runner().test(sha)["replay_of"] == newer
    nightly.call(*TORCHREPRO, "doctor", "--platform=sample", f"--registry={quay.own}", code=None)
    assert quay.pages_listed == 3
    assert set(quay.old_tags) < registry().tags

    (tag,) = [tag for tag in registry().tags if newer in tag]
    quay.delete(quay.own, tag)
    assert runner().test(sha)["replay_of"] == older
    nightly.run("report", newer, "--push")
    for index in ("torchrepro tags", "damaged"):
        overwrite_index(registry, tmp_path, index)
        assert runner().inspect("triage", newer)["run"] == newer
    overwrite_index(registry, tmp_path, "\n".join(["torchrepro tags", *registry().tags - {tag}]))
    assert runner().inspect("triage", sha)["run"] == newer


def test_an_image_is_found_under_an_old_tag_and_by_its_digest_alone(runner, quay, upstream):
    sha, before, after = upstream.commit(), runner(), runner()
    before.upstream = after.upstream = upstream.path
    before.configure(image={"tag": "old_{sha7}"})
    image = before.inspect("build", "--sha", sha, "--push")["image"]
    before.podman("untag", image["id"])
    select = ("select", "--category=cpu", "--push")
    assert "There is no sample image" in after.run(*select, "--sha", sha, code=2).stderr
    assert after.inspect(*select, f"--image=@{image['digest']}")["sha"] == sha
    after.configure(image={"old_tags": ["old_{sha7}"]})
    assert after.inspect(*select, "--sha", sha)["checked"]


def test_a_build_that_pushes_nothing_needs_no_login(runner, sample, quay):
    quay.hides_absent_repositories = True
    assert runner().inspect("build", "--sha", sample.nights[-2])["conclusion"] == "success"


@pytest.mark.parametrize("env", [{}, WORKFLOW], ids=["by hand", "in a workflow"])
def test_a_night_that_the_index_missed_is_still_the_baseline(runner, sample, quay, registry, tmp_path, env):
    quay.cache_seconds = 0
    missed = runner().test(sample.nights[-2], "--push")["id"]
    overwrite_index(registry, tmp_path, "torchrepro tags")
    tonight = runner(**env)
    tonight.test(sample.nights[-1], "--push", code=1)
    assert tonight.inspect("triage")["against"] == missed


def test_the_index_catches_up_once_a_week_and_forgets_what_is_gone(registry, quay, tmp_path):
    quay.cache_seconds, quay.old_tags = 0, ["pushed-by-another"]
    for days, tags in ((6, {"gone"}), (8, {"gone", "pushed-by-another"})):
        overwrite_index(registry, tmp_path, f"torchrepro tags\n# listed {int(time.time()) - days * 86400}\ngone")
        registry().save_index()
        assert registry().tags == tags
    listed, reader = quay.pages_listed, registry()
    assert not reader.pull(None, f"{quay.own}:gone")
    reader.save_index()
    assert (registry().tags, quay.pages_listed) == ({"pushed-by-another"}, listed)
