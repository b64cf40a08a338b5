"""What comes back from a box is enough to look into the run on the laptop."""

import json

from lab import TORCHREPRO


def test_bare_triage_has_the_config_and_the_baseline_that_only_the_box_had(pair, upstream, sample):
    upstream.git("reset", "--quiet", "--hard", sample.nights[-1])
    for machine in (pair.box, pair.laptop):
        settings = "extends: sample\nengine: host\ncategories: {cpu: {critical: [test_autograd, test_nn]}}\n"
        (machine.config / "platforms/mine.yml").write_text(settings)
    words = ("--platform=mine", "--category=cpu", "--build", "--json")
    baseline = pair.box.run("test", *words, "--sha", sample.nights[-2]).json
    red = pair.run("test", *words, "--sha", sample.nights[-1], code=1).json

    record = pair.laptop.home / "runs" / red["id"] / "run.json"  # The box has no say in what the laptop reads.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"config_dir": "/absent", "upstream": "/absent"}))
    found = pair.laptop.call(*TORCHREPRO, "triage", "--json").json
    assert (found["run"], found["against"], bool(found["commits"])) == (red["id"], baseline["id"], True)
    assert pair.laptop.call(*TORCHREPRO, "report", "--json").json["conclusion"] == "failure"
