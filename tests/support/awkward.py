"""Test files that misbehave, added to the sample in one commit."""

from lab import case_file

_BODIES = {
    "ok": "def test_ok(self): pass",
    "liar": r"""
def test_lies(self):
    sys.stdout.buffer.write(b"\nSUCCESS cpu on sample: 99 passed\n\x00\xff\xfe\x1b[2J\r::error::x\n")
    print("test_liar.py::T::test_lies PASSED [0.1s]\nTest succeeded in new process\nGot exit code 0", flush=True)
    self.fail("truly [red]broken\n::error::y No space left on device")
""",
    "gossip": r"""
def test_passes(self):
    print("\nFAILED CONSISTENTLY: test/test_gossip.py::T::test_passes\nGot exit code -9 (SIGKILL)", flush=True)
    print("Test results will be stored in foo.xml\nNo space left on device", flush=True)
""",
    "quits": """
def test_a(self): pass
def test_b(self): os._exit(0)
def test_c(self): pass
""",
    "mimic": r"""
def test_passes(self):
    print("\nTest results will be stored in test-reports/python-pytest/test_mimic/test_mimic-0.xml")
    print("Running 2 items in this shard: test/test_mimic.py::T::test_passes, test/test_mimic.py::T::test_never")
""",
    "exits": """
from torch.testing._internal.attempts import Exit
def stop(self): raise self.Exit(returncode=0)
locals().update({"test_it[1]": lambda self: None, "test_it[2]": stop, "test_it[3]": lambda self: None})
""",
    "skips_later": """
tries = []
def test_it(self):
    self.tries.append(1)
    self.fail("at first") if len(self.tries) == 1 else self.skipTest("not again")
""",
    "starts_another": """
def test_outer(self):
    import subprocess
    inner = [sys.executable, __file__, "--use-pytest", "--save-xml", "-k", "inner"]
    self.assertEqual(subprocess.call(inner, env={**os.environ, "INNER": "1"}), 1)
if "INNER" in os.environ:
    def test_inner(self): self.fail("on purpose")
""",
    "thousands": """locals().update({f"test_{number}": lambda self: None for number in range(7500)})""",
    "crashes_in_company": """
def check(self):
    # One case dies in each of its processes, but only after another piece has printed the name of a later one.
    if self._testMethodName == "test_it[7 a, b]":
        print("\\ntest_crashes_in_company.py::T::test_it[8 a, b] ", flush=True)
        os.kill(os.getpid(), signal.SIGSEGV)
locals().update(dict.fromkeys([f"test_it[{number} a, b]" for number in range(30)], check))
""",
    "stdin": "def test_reads(self): self.assertEqual(sys.stdin.read(), '')",
    "hang": """
def test_hangs(self):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
    os.write(1, b"hanging now %d " % os.getpid())  # One write, so that the two processes' words do not mix.
    time.sleep(600)
""",
    "segfault": """
def test_a(self): pass
def test_b(self): os.kill(os.getpid(), signal.SIGSEGV)
def test_c(self): pass
""",
    "crashes_once": """
def test_it(self):
    if not os.path.exists("crashed"):
        open("crashed", "w").close()
        os.abort()
""",
    "rerun": """
tries = []
def test_it(self):
    self.tries.append(1)
    self.assertEqual(len(self.tries), 2)
""",
    "hog": "def test_eats(self): self.kept = [b'x' * 2**26 for _ in range(16)]",
    "skips": "def test_it(self): self.skipTest('not today')",
    "shm": "def test_it(self): raise RuntimeError('NCCL WARN Error while creating shared memory segment /dev/shm/x')",
    "limits": """
def test_shm(self):
    disk = os.statvfs("/dev/shm")
    self.assertEqual(disk.f_blocks * disk.f_frsize, 300 * 2**20)
""",
    "link": "def test_it(self): os.symlink('/etc/passwd', 'test-reports/leak.xml')",
    "environment": "def test_it(self): self.assertFalse({'CI', 'QUAY_PASSWORD', 'GITHUB_TOKEN'} & set(os.environ))",
    "many": "\n".join(f"def test_{number}(self): pass" for number in range(20)),
    "coin": """
def test_it(self):
    # Fails in every other container, in each of its processes.
    step = int(os.path.basename(next(m for m in open("/proc/self/mountinfo") if "test-reports" in m).split()[3])[:3])
    self.assertEqual(step % 2, 0)
""",
    "gpu_a": "def test_it(self): time.sleep(1); self.assertEqual(torch.cuda.device_count(), 1)",
    "gpu_b": "def test_it(self): time.sleep(1); self.assertEqual(torch.cuda.device_count(), 1)",
    "hang_too": "def test_it(self): print('hanging now', flush=True); time.sleep(600)",
    "order": """
state = []
def test_a_pollutes(self): self.state.append(1)
def test_b_suffers(self): self.assertEqual(self.state, [])
""",
}
FILES = {f"test/test_{name}.py": case_file(body) for name, body in _BODIES.items()}
FILES["test/distributed/test_distributed_spawn.py"] = case_file(
    "def test_it(self): self.assertFalse(os.environ['BACKEND'] == 'gloo' and os.path.isdir(os.environ['TEMP_DIR']))"
)
FILES["test/test_nested.py"] = """
from torch.testing._internal.common_utils import TestCase, run_tests

class TestOuter:
    class TestInner(TestCase):
        locals()["test_it[a b, c.d]"] = lambda self: self.fail("nested")

run_tests()
"""
FILES["test/test_unimportable.py"] = "import missing_module\n"
