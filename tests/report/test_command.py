from pathlib import Path

import msgspec

from torchrepro.answers.findings import Finding
from torchrepro.model.bundle import pack, unpack
from torchrepro.model.usage import Usage, UsageSample, write_usage
from torchrepro.report.bisect_page import write_page

CASES = [("test_bad", "failed", 0), ("test_good", "passed", 0)]


def test_a_red_run_is_reported_in_its_folder_and_the_job_summary(machine, make_run, tmp_path):
    run = make_run("failure", ["failed"], CASES, folder=machine.home / "runs")
    machine.env["GITHUB_STEP_SUMMARY"] = str(tmp_path / "summary")
    document = machine.run("report", run.record.id, "--json").json
    assert document.pop("conclusion") == "failure"
    assert {Path(path).parent for path in document.values()} == {run.path / "report"}
    assert all("test_bad" in Path(document[form]).read_text() for form in ("html", "markdown", "junit"))
    assert (tmp_path / "summary").read_text() == Path(document["markdown"]).read_text()


def test_a_users_run_folder_is_not_written_to(machine, make_run, tmp_path):
    run = make_run("failure", ["failed"], CASES)
    before = set(run.path.iterdir())
    assert Path(machine.run("report", run.path, "--json").json["html"]).is_relative_to(machine.home)
    assert set(run.path.iterdir()) == before
    assert str(tmp_path / "out" / "report.html") in machine.run("report", run.path, "--output", tmp_path / "out").stdout
    assert "--output" in machine.run("report", run.path, "--output", run.path / "run.json", code=3).stderr


def test_an_earlier_report_is_replaced_and_a_users_file_of_that_name_is_not(machine, make_run, tmp_path):
    run, out = make_run("failure", ["failed"], CASES), tmp_path / "out"
    for _ in range(2):
        machine.run("report", run.path, "--output", out)
    for name in ("junit.xml", "summary.md", "report.html"):
        (out / name).write_text("## Mine\n")
        assert f"{name} was not written by" in machine.run("report", run.path, "--output", out, code=2).stderr
        assert (out / name).read_text() == "## Mine\n"


def test_a_bisections_page_shows_its_findings_and_damaged_ones_are_refused(machine, make_run):
    run = make_run("success", ["failed"], CASES, folder=machine.home / "runs")
    run.record.purpose = "bisect"
    run.save()
    findings = [Finding(test="test_bad", verdict="flaky", bad="b" * 40)]
    (run.path / "bisect.json").write_bytes(msgspec.json.encode(findings))
    page = Path(machine.run("report", run.record.id, "--json").json["html"]).read_text()
    assert "Bisect: flaky" in page
    assert page == write_page(run, findings).read_text()
    (run.path / "bisect.json").write_text('[{"test": ')
    assert "cut off or damaged" in machine.run("report", run.record.id, code=2).stderr


def test_each_shard_keeps_its_plots_through_packing_and_merging(machine, make_run, tmp_path):
    for number in (1, 2, 3):
        shard = make_run("success", ["passed"], [(f"test_{number}", "passed", 0)])
        shard.record.shard = (number, 3)
        shard.save()
        start = shard.record.started.timestamp()
        write_usage(shard.path, [Usage(shard=number, samples=[UsageSample(start, start + 10, {"cpu": 11 * number})])])
        if number == 3:
            (shard.path / "usage.json").write_text('[{"samples": [{"start": 1')
        pack(shard, tmp_path / "shard.zip")
        unpack(tmp_path / "shard.zip", tmp_path / "job" / str(number), "the shard")
    page = Path(machine.inspect("report", tmp_path / "job")["html"]).read_text()
    assert all(text in page for text in ("Shard 1: CPU", "peak 11%", "Shard 2: CPU", "peak 22%"))
    assert "Shard 3" not in page
