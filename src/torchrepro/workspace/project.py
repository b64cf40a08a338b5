"""Decide which commit of which repository is the project under test. An external suite names one too."""

from dataclasses import dataclass, replace
from functools import partial

from torchrepro.model.fields import PROJECT_SUITE
from torchrepro.model.run import Run
from torchrepro.options.project import split_revision
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.upstream.repository import Repository
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials
from torchrepro.workspace.context import Context

PIN = "suite"  # Its key in a record's `image.layer`.
UNCOMMITTED = "uncommitted"  # The key that is there too if that commit is only on the host that made the record.


@dataclass(frozen=True)
class Project:
    """One state of a project."""

    repository: Repository
    commit: str

    @property
    def pin(self) -> str:
        return f"{self.repository.shown}@{self.commit}"

    @property
    def option(self) -> str:
        """The value of --project that will mean this state tomorrow too."""
        return f"{self.repository.shown}#{self.commit}"


def edits_not_pushed() -> UsageError:
    cause = "A project's uncommitted edits are not pushed, since they may hold files that nobody else should see."
    return UsageError(cause, "Commit them, or leave out --push.")


def repository_at(context: Context, location: str, named_by: str) -> Repository:
    """Open a repository by its address or its path. `named_by` is the option or key to check if that fails."""
    path = user_path(context.workspace.cwd, location)
    url = str(path) if path.is_dir() else location
    make = partial(Repository, url, context.home, context.progress, named_by)
    return context.workspace.once(("repository", url), make)


def project_of(context: Context) -> Project | None:
    """Find the project of --project, or else the suite's. A folder is read once, so all commands agree."""
    given, external = context.options.project, context.config.suite.external
    if given is None:
        if external and not external.repository:
            raise UsageError(f"The suite {context.config.platform.suite} is a project's.", "Name that with --project.")
        key = "external.repository, and external.commit"
        return Project(repository_at(context, external.repository, key), external.commit) if external else None
    location, name = split_revision(given)
    repository = repository_at(context, location, "--project")

    def find() -> Project:
        commit = repository.resolve(name) if name else repository.present()
        state = "as it is now" if repository.is_edits(commit) and not name else f"at {commit[:12]}"
        context.progress.say(f"The project is {repository.shown}, {state}.")
        return Project(repository, commit)

    return context.workspace.once(("project", given), find)


def pinned_options(context: Context, options: WorkspaceOptions) -> WorkspaceOptions:
    """Have --project name the state that was tested, for a line that must mean the same tomorrow."""
    project = project_of(context) if options.project and not options.dry_run else None
    if project is None:
        return options
    is_implied = (options.suite or "").startswith(PROJECT_SUITE)
    return replace(options, project=project.option, suite=None if is_implied else options.suite)


def commit_in(run: Run) -> str | None:
    """Return the commit of the project that a run tested, if it had one."""
    return run.record.image.layer.get(PIN, "").rpartition("@")[2] or None


def _location_in(run: Run) -> str:
    return run.record.image.layer.get(PIN, "").rpartition("@")[0]


def is_of_same_project(context: Context, run: Run, like: Run) -> bool:
    """Tell a run of another's project, or of --project, from one of a project that only has the same name."""
    if not ((commit := commit_in(run)) and (run.record.suite or "").startswith(PROJECT_SUITE)):
        return True
    try:
        if (project := recorded_project(context, like)) is None:
            return True
        # Another clone of it, or the folder after a move, has that commit.
        return _location_in(run) == project.repository.shown or project.repository.find(commit) is not None
    except TorchreproError:
        return _location_in(run) == _location_in(like)


def recorded_project(context: Context, run: Run) -> Project | None:
    """Find the project of a run. Only a trusted record may say where that is fetched from."""
    commit, external = commit_in(run), context.config.suite.external
    if commit is None:
        return None
    if context.options.project:
        location = split_revision(context.options.project)[0]
    elif external and external.repository:
        location = external.repository
    elif context.is_trusted and not run.provenance.foreign:
        location = _location_in(run)
    else:
        shown = without_credentials(_location_in(run))[:300]
        cause = f"Run {run.record.id} is not trusted, and its project would be fetched from {shown!r}."
        raise UsageError(cause, "If you trust that, name it with --project.")
    return Project(repository_at(context, location, "--project"), commit)
