"""The options for PyTorch's HUD."""

from torchrepro.options.declaration import Group, Option, declare


class HudOptions(Group):
    """What the HUD is told."""

    hud: bool = declare(False, Option("send the result to PyTorch's HUD"))
    correct: bool = declare(False, Option("with --hud, take the place of a wrong result that the HUD already has"))
