"""Whose an image's name is."""

import pytest

from torchrepro.model.record import ImageIdentity


@pytest.mark.parametrize(
    ("fields", "is_removed"),
    [
        ({"image_supplied": False}, True),
        ({"image_supplied": True, "purpose": "repro"}, False),
        ({"category": "build"}, True),  # These two are as an earlier release wrote them.
        ({"purpose": "repro"}, False),
    ],
)
def test_a_name_is_ours_only_if_a_run_gave_it(keeper, fields, is_removed):
    name = "localhost/keep-me:aaaaaaa"
    image = keeper.image(name, "base", kind="commit", commit="a" * 40)[-64:]
    keeper.add_run(0, image=ImageIdentity(ref=name, id=image), **fields)
    assert (name in keeper.gc("--max-size", "1b")) == is_removed
