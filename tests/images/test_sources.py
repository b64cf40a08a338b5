"""Which sources a build tries, and how the way that an image was made is written in its label."""

import pytest

from torchrepro.images.build import sources_for
from torchrepro.images.compile import CompiledImage
from torchrepro.images.labels import RECIPE_LABEL, recipe_detail, recipe_label
from torchrepro.images.reuse import AlreadyBuiltImage, OverlaidImage
from torchrepro.images.wheel import Wheel, WheelImage
from torchrepro.options.testing import BuildOptions


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({}, [AlreadyBuiltImage, CompiledImage]),
        ({"options": BuildOptions(reuse=True)}, [AlreadyBuiltImage, OverlaidImage, CompiledImage]),
        ({"untrusted": True}, [AlreadyBuiltImage, OverlaidImage, CompiledImage]),
        ({"untrusted": True, "options": BuildOptions(no_cache=True)}, [CompiledImage]),
        ({"untrusted": True, "exports": True}, [CompiledImage]),
        ({"untrusted": True, "wheel": Wheel("2.14.0", ())}, [WheelImage]),
    ],
)
def test_a_build_chooses_its_sources_from_its_options_alone(request_, expected):
    plain = {"compiler": None, "options": BuildOptions(), "wheel": None, "exports": False, "untrusted": False}
    assert [type(source) for source in sources_for(**plain | request_)] == expected


def test_a_recipe_label_keeps_its_released_form():
    name, label = "torch-2.14.0+cpu-py3-none-any.whl", "wheel-torch-2.14.0%2Bcpu-py3-none-any.whl"
    assert recipe_label("wheel", name) == label
    assert [recipe_detail({RECIPE_LABEL: label}, kind) for kind in ("wheel", "overlay")] == [name, None]
