"""What the user asked for. `cli.options` declares the flag behind each field."""

from dataclasses import dataclass
from pathlib import Path

from torchrepro.util.text import without_credentials
from torchrepro.util.units import Budget


@dataclass(frozen=True, kw_only=True)
class Request:
    cwd: Path  # Where relative paths start. nox changes the process's own directory.

    platform: str | None = None
    sha: str | None = None
    upstream: str | None = None
    image: str | None = None
    registry: str | None = None
    engine: str | None = None
    config_dir: Path | None = None
    dry_run: bool = False
    json: bool = False
    quiet: bool = False
    push: bool = False

    build: bool = False
    reuse: bool = False
    wheel: str | None = None
    only_if_needed: bool = False
    no_cache: bool = False
    rebuild_toolchain: bool = False

    suite: str | None = None
    packages: Path | None = None
    libraries: Path | None = None
    artifact_run: str | None = None

    category: str | None = None
    categories: tuple[str, ...] = ()
    tier: str | None = None
    include: tuple[str, ...] = ()
    keyword: str | None = None
    timeout: int | None = None
    memory: int | None = None
    gpus: tuple[str, ...] = ()
    disabled_tests: str | None = None
    allow_failures: bool = False
    allow_skip: bool = False

    base: str | None = None
    tree: Path | None = None
    changed: tuple[str, ...] = ()
    budget: Budget | None = None
    durations: Path | None = None
    depth: int | None = None
    passes: tuple[str, ...] = ()

    cells: tuple[str, ...] = ()
    untrusted: bool = False
    shard: tuple[int, int] | None = None
    shards: int | None = None
    plan: str | None = None
    jobs: int | None = None
    hud: bool = False
    fail_on_error: bool = False

    fresh: bool = False
    replay: str | None = None
    src: Path | None = None

    run: str | None = None
    against: str | None = None
    test: tuple[str, ...] = ()
    full: bool = False
    repeat: int | None = None
    flaky: bool = False
    output: Path | None = None
    notify_email: tuple[str, ...] = ()
    notify_webhook: str | None = None  # A secret. Empty for the environment's.
    webhook_format: str | None = None
    notify_on: str | None = None

    good: str | None = None
    bad: str | None = None
    good_image: str | None = None
    bad_image: str | None = None
    command: str | None = None
    no_confirm: bool = False
    native_arch: bool = False
    max_compiles: int | None = None
    max_time: int | None = None

    limit: int | None = None
    older_than: int | None = None
    max_size: int | None = None
    directory: Path | None = None

    def flags(self, *names: str) -> list[str]:
        """The options that set these fields again."""
        words = []
        for name in names:
            flag, value = "--" + name.replace("_", "-"), getattr(self, name)
            if value is True:
                words.append(flag)
            elif value and name == "include":
                words += [flag, *value]
            elif isinstance(value, Budget):
                words += [flag, str(value.seconds or f"{value.share * 100:g}%")]
            elif value and name == "shard":
                words += [flag, f"{value[0]}/{value[1]}"]
            elif value:
                text = without_credentials(",".join(value) if isinstance(value, tuple) else str(value))
                words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
        return words
