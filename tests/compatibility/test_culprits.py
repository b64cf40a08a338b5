"""A release investigates a red night, pushes its answers and files an issue. Today's code goes on from there."""

import os

import pytest

from github_server import REPOSITORY, serve_github
from lab import TORCHREPRO, Upstream

BROKEN = "test/test_autograd.py::TestAutograd::test_grad_accumulates"


def test_its_answers_tag_index_and_issue_are_taken_over(release, new_machine, registry_server, quay, tmp_path):
    if release.commit == "2a22eaa":
        pytest.skip("that release had no investigate")
    with serve_github() as github:
        env = quay.env | github.env | {"GITHUB_EVENT_NAME": "schedule"}
        old, new = (new_machine(tmp_path / "upstream", **env) for _ in range(2))
        for machine in (old, new):
            machine.configure(registry=quay.own, categories={"cpu": {"critical": ["test_autograd"]}})
        sample = old.call(release.torchrepro, "sample", old.upstream, "--json").json
        upstream = Upstream(old.upstream)
        upstream.git("reset", "--quiet", "--hard", sample["nights"][-2])
        good = upstream.commit({"torch/own.py": f"# {os.urandom(8).hex()}\n"})
        upstream.git("cherry-pick", "--no-commit", sample["culprits"][BROKEN])
        culprit = upstream.commit()

        def night(machine, program, sha, code):
            def run(command, *arguments, code=0):
                return machine.call(*program, command, *machine.options, *arguments, "--json", code=code).json

            run("nightly", "--sha", sha, "--categories=cpu", "--push", code=code)
            found = run("investigate", "--push")
            return found, [
                (one["number"], one["action"]) for one in run("report", "--file-issues", REPOSITORY)["issues"]
            ]

        night(old, [release.torchrepro], good, 0)
        found, issues = night(old, [release.torchrepro], culprit, 1)
        assert (found["results"][0]["commits"], issues) == ([culprit], [(1, "opened")])

        # This runner has nothing but the registry, whose own list of tags is still the empty one.
        carried, issues = night(new, TORCHREPRO, upstream.commit(), 1)
        (answer,) = carried["results"]
        assert (answer["commits"], answer["since"]) == ([culprit], found["results"][0]["since"])
        assert (carried["compiles"], [number for number, _ in issues]) == (0, [1])

        upstream.git("revert", "--no-commit", culprit)
        assert night(new, TORCHREPRO, upstream.commit(), 0)[1] == [(1, "closed")]
        assert len(github.issues) == 1
