"""Reading a project's folder and history."""

import pytest

from projects import new_repository
from published_index import tree_of
from torchrepro.model.progress import Progress
from torchrepro.options.project import name_of, split_revision
from torchrepro.upstream.projectinputs import needs_build
from torchrepro.upstream.repository import Repository, submodule_address
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home


@pytest.fixture
def opened(tmp_path):
    return lambda place: Repository(str(place), Home(tmp_path / "state", tmp_path / "cache"), Progress(), "--project")


def files_of(repository, commit, folder):
    repository.write(folder, commit, trusted=True)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


LITTER = {"my env/pyvenv.cfg": "", "my env/lib/x.py": "", "a/__pycache__/b.pyc": "", "build/x": "", "a/_C.so": ""}


def test_edits_become_a_commit_of_ours_and_the_folder_is_only_read(opened, tmp_path):
    own = new_repository(tmp_path / "own", {"kept": "1", "edited": "1", "gone": "1", ".gitignore": "secret\n"})
    assert opened(own.path).present() == own.first
    write(own.path, {"edited": "2", "né w.py": "3", "secret": "", **LITTER})
    (own.path / "gone").unlink()
    before, repository = tree_of(own.path), opened(own.path)
    commit = repository.present()
    expected = {"kept": "1", "edited": "2", "né w.py": "3", ".gitignore": "secret\n"}
    assert files_of(repository, commit, tmp_path / "out") == expected and tree_of(own.path) == before
    assert opened(own.path).present() == commit and repository.resolve(f"{commit}~1") == own.first
    assert repository.is_edits(commit) and not repository.is_edits(own.first)


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_status_hides_counts(opened, tmp_path, mark):
    own = new_repository(tmp_path / "own", {"hidden": "1", "sparse": "1"})
    own.git("update-index", mark, "hidden")
    own.git("update-index", "--skip-worktree", "sparse")
    (own.path / "sparse").unlink()
    assert opened(own.path).present() == own.first
    write(own.path, {"hidden": "2"})
    repository = opened(own.path)
    assert files_of(repository, repository.present(), tmp_path / "out") == {"hidden": "2", "sparse": "1"}


def test_a_folder_with_no_git_has_the_history_of_its_states(opened, tmp_path):
    write(tmp_path / "plain", {"a.py": "1", **LITTER})
    first = opened(tmp_path / "plain").present()
    write(tmp_path / "plain", {"a.py": "2"})
    repository = opened(tmp_path / "plain")
    second = repository.present()
    assert [commit.sha for commit in repository.log(second)] == [second, first] and repository.present() == second
    assert files_of(repository, first, tmp_path / "out") == {"a.py": "1"}
    with pytest.raises(UsageError, match="not the top of a git repository"):
        repository.resolve("main")


def test_a_folder_inside_a_repository_leaves_out_what_that_ignores(opened, tmp_path):
    around = new_repository(tmp_path / "around", {".gitignore": ".env\n/unpacked\n", "part/a.py": "1", "part/b": ""})
    write(around.path, {"part/.env": "secret", "part/new.py": "2", "unpacked/deep/a.py": "3"})
    (around.path / "part/b").unlink()
    for name, files in {
        "part": {"a.py": "1", "new.py": "2"},
        "unpacked/deep": {"a.py": "3"},
        "unpacked": {"deep/a.py": "3"},
    }.items():
        repository = opened(around.path / name)
        assert files_of(repository, repository.present(), tmp_path / name.replace("/", "-")) == files


def test_edits_in_a_submodule_are_never_left_out_unnoticed(opened, tmp_path):
    library, own = (new_repository(tmp_path / name, {"f": "1"}) for name in ("library", "own"))
    own.git("submodule", "--quiet", "add", library.path, "lib")
    commit = own.commit()
    assert files_of(opened(own.path), commit, tmp_path / "out")["lib/f"] == "1"
    (own.path / "lib/f").write_text("2")
    with pytest.raises(UsageError, match=r"submodule lib of .* has uncommitted edits"):
        opened(own.path).present()


@pytest.mark.parametrize(
    ("origin", "url", "address"),
    [
        ("https://host/team/own.git", "../lib.git", "https://host/team/lib.git"),
        ("git@host:team/own.git", "../../other/lib", "git@host:other/lib"),
        ("https://host/team/own", "git@host:lib", "git@host:lib"),
        ("https://host/team/own", "/etc", None),
        ("https://host/team/own", "ext::sh -c true", None),
    ],
)
def test_a_submodules_address_starts_from_the_origin(opened, tmp_path, origin, url, address):
    own = new_repository(tmp_path / "own", {".gitmodules": f'[submodule "a.b"]\npath = lib\nurl = {url}\n'})
    own.git("remote", "add", "origin", origin)
    repository = opened(own.path)
    assert submodule_address(repository, repository.present(), "lib") == address


def test_what_needs_a_build():
    packages = {"src/mine"}
    copied = ["src/mine/a.py", "src/mine/deep/agent.py", "tests/helper.py", "test_a.py", "README.md", "docs/conf.py"]
    built = ["setup.py", "src/mine/a.cpp", "scripts/a.py", "tests/a.json"]
    assert [path for path in (*copied, *built) if needs_build(path, packages)] == built


def test_a_project_is_named_by_its_folder_or_repository():
    given = ["/a/My Project", "https://host/t/vllm.git#release/1", "git@host:x/a.b.git", "/a/é"]
    assert list(map(name_of, given)) == ["my-project", "vllm", "a.b", "yours"]
    assert split_revision(given[1]) == ("https://host/t/vllm.git", "release/1")
