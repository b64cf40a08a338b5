"""What a run is, and whose, follows it everywhere."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from direct import context_of
from records import write_run
from torchrepro.model.provenance import PartialReason, Provenance
from torchrepro.model.run import Origin, Run, new_run_id
from torchrepro.workspace.secrets import secrets_for

provenances = st.builds(
    Provenance,
    **dict.fromkeys(("filtered", "foreign", "untrusted", "sha_unverified", "image_supplied"), st.booleans()),
    edited=st.sampled_from([(), ("a.py",)]),
    extra_env=st.sampled_from([(), ("A=1",)]),
    replay_of=st.sampled_from([None, new_run_id()]),
)


@given(provenances, provenances)
def test_joining_loses_no_doubt_and_invents_none(one, other):
    assert set(one.joined(other).why_partial()) == {*one.why_partial(), *other.why_partial()}


def test_a_record_keeps_its_provenance_under_the_released_keys(tmp_path):
    run, whole = write_run(tmp_path, {}), Provenance(filtered=True, edited=("a.py",), foreign=True, upstream="u")
    run.record.provenance = whole
    run.save()
    assert Run.open(run.path).record.provenance == whole
    assert json.loads((run.path / "run.json").read_text()).items() >= {"filtered": True, "edited": ["a.py"]}.items()


def test_a_strangers_record_cannot_say_that_it_is_none(tmp_path):
    run = write_run(tmp_path, {}, foreign=False, image_supplied=False)
    assert Run.open(run.path).provenance.why_partial() == [PartialReason.UNTRUSTED_RECORD]
    assert Run.open(run.path).provenance.image_supplied
    assert Run.open(run.path, Origin.REGISTRY).provenance.why_partial() == []


def test_an_old_replay_is_taken_for_a_strangers_and_an_old_image_name_for_the_users(tmp_path):
    record = write_run(tmp_path, {}, foreign=None, replay_of=new_run_id()).record
    assert (record.provenance.foreign, record.provenance.image_supplied) == (True, True)
    assert not msgspec.structs.replace(record, replay_of=None).provenance.foreign
    assert not msgspec.structs.replace(record, category="build").provenance.image_supplied


@pytest.mark.parametrize(
    ("origin", "fields", "gets_secret"),
    [
        (Origin.OWN, {}, True),
        (Origin.REGISTRY, {}, True),
        (Origin.UNTRUSTED, {}, False),
        (Origin.OWN, {"foreign": True}, False),
        (Origin.REGISTRY, {"foreign": True}, False),
        (Origin.OWN, {"untrusted": True}, False),
    ],
)
def test_only_trusted_steps_get_secrets_when_they_run_again(machine, tmp_path, origin, fields, gets_secret):
    machine.configure(secrets={"tests": ["LICENCE"], "build": ["LICENCE"]})
    machine.env["LICENCE"] = "hush"
    run = Run.open(write_run(tmp_path, {}, **fields).path, origin)
    with context_of(machine) as context:
        assert bool(secrets_for(context.for_run(run), "tests")) == gets_secret
        assert bool(secrets_for(context.inheriting(run), "compile")) == gets_secret


def test_variables_stay_a_doubt_wherever_the_steps_run():
    passed_on = Provenance(extra_env=("A=1", "B=1")).passed_on()
    assert passed_on.why_partial() == [PartialReason.EXTRA_ENV]
    assert passed_on.joined(Provenance(extra_env=("A=2",))).extra_env == ("A=2", "B=1")
