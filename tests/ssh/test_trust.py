"""A record that came back from --on is another host's word."""

from lab import TORCHREPRO
from ssh_server import HOST


def test_a_record_from_the_box_cannot_choose_the_host_engine_here(pair, sample):
    words = ("--category=cpu", "--sha", sample.nights[-2], "--json")
    run = pair.run("test", *words, "--engine=host", "--build", "-i", "test_torch").json["id"]
    refused = pair.laptop.run("test", "--category=cpu", "--replay", run, code=None)
    assert refused.code and "only --engine host allows" in refused.stderr
    assert not (pair.laptop.home / "cache/host").exists()
    assert HOST in pair.laptop.call(*TORCHREPRO, "test", "--resume", run, code=2).stderr
