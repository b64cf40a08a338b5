"""Expand the value of --categories."""

from torchrepro.config.loader import Config


def requested_categories(config: Config, asked: tuple[str, ...]) -> list[str]:
    """List the categories that `asked` means, with `all`, `build-only` and the default resolved."""
    if asked in ((), ("all",)):
        return list(config.platform.default_categories or config.suite.categories)
    if asked == ("build-only",):
        return []
    for category in asked:
        config.category(category)
    return list(asked)
