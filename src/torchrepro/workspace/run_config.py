"""Reuse the config, upstream and registry that a run was made with, so that later commands need not name them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from torchrepro.config.loader import UnknownName, load_config
from torchrepro.model.run import Run
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.util.errors import UsageError
from torchrepro.workspace.workspace import Workspace


def with_settings_of(run: Run, options: WorkspaceOptions, workspace: Workspace) -> WorkspaceOptions:
    """Fill in the options that were not given from the run's own settings."""
    if (settings := run.settings) is None:
        return options
    folder = options.config_dir
    if folder is None and settings.config_dir:
        record = run.record
        find = partial(_config_folder, Path(settings.config_dir), run, workspace)
        folder = workspace.once(("config folder", settings.config_dir, record.platform, record.suite), find)
    upstream, registry = options.upstream or settings.upstream, options.registry or settings.registry
    return replace(options, config_dir=folder, upstream=upstream, registry=registry)


def _config_folder(folder: Path, run: Run, workspace: Workspace) -> Path | None:
    """Return the run's config folder. If it is gone, fall back to the built-in config where that has the platform."""
    if folder.is_dir():
        return folder
    gone = f"Run {run.record.id} was made with the config in {folder}, which is gone."
    try:
        load_config(run.record.platform, None, run.record.suite)
    except UnknownName:
        raise UsageError(gone, "Say where it is now, with --config-dir.") from None
    workspace.progress.warn(f"{gone} The built-in config is used, unless --config-dir names another.")
    return None
