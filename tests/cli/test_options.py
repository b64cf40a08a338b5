"""The three faces, without an engine."""

import pytest

from lab import NOX, TORCHREPRO

SHA = "ab" * 20


@pytest.fixture
def bare(new_machine):
    """A machine on which podman and git note that they were called, and fail."""
    machine = new_machine()
    machine.program("podman", f"touch {machine.path}/called; exit 1")
    machine.program("git", f'case "$*" in *describe*) ;; *) touch {machine.path}/called;; esac; exit 1')
    yield machine
    assert not (machine.path / "called").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tset", "Did you mean 'test'?"),
        ("test", "--category"),
        ("test --category sgpus", "Did you mean 'sgpu'?"),
        ("test --category cpu --dry", "Did you mean --dry-run?"),
        ("test --category cpu --timeout 0", "expected a duration"),
        ("test --category cpu -i test_nn.TestNN.test_x", "use -k"),
        ("test --category cpu -i a --tier full", "Leave out one"),
        ("test --category cpu -k a,b", "found ','"),
        ("test --category cpu -k not", "ends early"),
        ("test --category cpu --memory 64", "give a unit"),
        ("test --category cpu --no-cache", "Add --build"),
        ("build --config-dir ~nobody-at-all/x", "not a folder"),
        ("triage http://[bad", "not valid"),
        ("build --sha=--upload-pack=x", "expected a commit"),
        ("build --platform cude", "Did you mean 'cuda'?"),
        ("build --platform _rhel9", "no platform"),
        ("build --platform sample", "Pass --upstream"),
        ("build --platform sample --upstream nowhere", "not a git repository"),
        ("build --platform sample --push", "--push needs a registry"),
        ("build --registry https://example.invalid", "expected a repository"),
        ("build --config-dir nowhere", "not a folder"),
        ("sample .", "empty"),
    ],
)
def test_a_wrong_request_exits_2_with_the_fix(bare, arguments, message):
    done = bare.call(*TORCHREPRO, *arguments.split(), code=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_an_error_is_still_one_json_document(bare):
    assert bare.call(*TORCHREPRO, "build", "--json", "--nope", code=2).json["exit_code"] == 2


def test_a_misspelt_flag_stops_nox_before_any_session_starts(bare):
    done = bare.call(*NOX, "-s", "build-cuda", "tests-sgpu", "--", "--sha", SHA, "--timout", "5", code=2)
    assert "Did you mean --timeout?" in done.stderr


def test_relative_paths_start_where_nox_was_called(bare):
    (bare.config / "platforms/mine.yml").write_text("extends: cpu\nenv: {MINE: 1}\n")
    options = ("--platform=mine", "--config-dir=config", "--sha", SHA, "--dry-run")
    assert "MINE=1" in bare.call(*NOX, "-s", "tests-cpu", "--", *options).stdout


@pytest.mark.parametrize(
    ("sessions", "options", "present", "absent"),
    [
        (["tests-sgpu"], [], ["--device nvidia.com/gpu=UUID-OF-GPU-0", "--shm-size=16g", "ONLY_FOR=cuda"], "kfd"),
        (["tests-mgpu"], ["--gpus=2,3"], ["GPU-2 --device nvidia.com/gpu=UUID-OF-GPU-3", "--timeout=43200"], "GPU-0"),
        (["tests-sgpu"], ["--platform=rocm"], ["/dev/kfd --device /dev/dri/renderD128", "--ipc=host"], "--shm-size"),
        (["build-rocm", "tests-mgpu"], ["-k", "foo"], ["USE_ROCM=1", "/dev/dri/renderD135", "-k foo"], "nvidia"),
        (["tests-cpu"], [], ["--timeout=7200", "-i test_linalg"], "--device"),
    ],
)
def test_a_dry_run_needs_no_gpu_podman_or_network(bare, sessions, options, present, absent):
    done = bare.call(*NOX, "-s", *sessions, "--", "--sha", SHA.upper(), "--dry-run", *options)
    assert all(text in done.stdout for text in (*present, SHA))
    assert absent not in done.stdout
    assert {line.split()[0] for line in done.stdout.splitlines()} <= {"mkdir", "printf", "podman"}
    assert "Test names are unchecked" in done.stderr
    assert not bare.home.exists()
