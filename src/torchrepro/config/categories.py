"""Which categories a request stands for."""

from torchrepro.config.loader import Config


def requested_categories(config: Config, asked: tuple[str, ...]) -> list[str]:
    if asked in ((), ("all",)):
        return list(config.platform.default_categories or config.suite.categories)
    if asked == ("build-only",):
        return []
    for category in asked:
        config.category(category)
    return list(asked)
