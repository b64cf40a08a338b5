"""What the host engine keeps apart, though it has no container to do that."""

import json
import re
from pathlib import Path

from lab import TORCHREPRO, case_file

# It fails if an earlier step has filled one of the caches in which PyTorch and its compilers keep code.
CACHES = """
def test_caches_are_empty(self):
    temporary, home = tempfile.gettempdir(), os.path.expanduser("~")
    cache = os.environ.get("XDG_CACHE_HOME", f"{home}/.cache")
    folders = [
        temporary,
        cache,
        os.environ.get("TORCHINDUCTOR_CACHE_DIR", f"{temporary}/torchinductor_user"),
        os.environ.get("TRITON_CACHE_DIR", f"{home}/.triton/cache"),
        os.environ.get("TORCH_EXTENSIONS_DIR", f"{cache}/torch_extensions"),
        os.environ.get("CUDA_CACHE_PATH", f"{home}/.nv/ComputeCache"),
    ]
    with open(os.environ["USED_FOLDERS"], "w") as file:
        json.dump(folders, file)
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
        open(f"{folder}/kernel", "x").close()

def test_a_socket_fits_in_the_temporary_folder(self):
    multiprocessing.connection.Listener(family="AF_UNIX").close()
"""


def test_each_step_has_temporary_and_cache_folders_of_its_own(new_machine, upstream, tmp_path):
    sha = upstream.commit({"test/test_caches.py": case_file(CACHES, "json, multiprocessing.connection, os, tempfile")})
    deep, used = tmp_path / ("deep" * 20), tmp_path / "used.json"
    deep.mkdir()
    own = {"HOME": tmp_path, "TMPDIR": deep, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", "USED_FOLDERS": used}
    machine = new_machine(upstream.path, **{name: str(path) for name, path in own.items()})
    machine.run("build", "--engine=host", "--sha", sha)
    for _ in range(2):
        assert machine.test(sha, "--engine=host", "-i", "test_caches")["counts"]["passed"] == 2
    assert [folder for folder in json.loads(used.read_text()) if Path(folder).exists()] == []


def test_the_temporary_folder_of_a_killed_job_is_removed_by_the_next(new_machine, upstream, tmp_path):
    waits = "def test_it(self): print('in', tempfile.gettempdir(), 'now', flush=True); time.sleep(60)"
    sha = upstream.commit({"test/test_waits.py": case_file(waits, "tempfile, time")})
    machine = new_machine(upstream.path)
    test = ("test", *machine.options, "--engine=host", "--category=cpu", "--sha", sha, "--build", "-i", "test_waits")
    with machine.started(*TORCHREPRO, *test) as job:
        folder = Path(re.search(r"in (\S+) now", machine.wait_for_log(b" now\n").read_text())[1])
        job.kill()
    assert folder.is_dir()
    machine.run("build", "--engine=host", "--sha", sha)
    assert not folder.exists()


def test_a_home_with_accents_works_in_the_c_locale(new_machine, sample, tmp_path):
    machine = new_machine(sample.path, LC_ALL="C", TORCHREPRO_HOME=str(tmp_path / "Zoë Müller"))
    assert machine.test(sample.nights[-2], "--engine=host", "--build")["conclusion"] == "success"


def test_pip_on_the_path_of_a_step_is_not_the_users(new_machine, upstream):
    body = "def test_it(self): self.assertIn('/roots/', shutil.which('pip')); subprocess.check_call(['pip', '-V'])"
    sha = upstream.commit({"test/test_pip.py": case_file(body, "shutil, subprocess")})
    assert new_machine(upstream.path).test(sha, "--engine=host", "--build", "-i", "test_pip")["counts"]["passed"] == 1
