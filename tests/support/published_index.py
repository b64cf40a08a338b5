"""The sample as PyTorch is published: releases on its own index and on PyPI, and the nights that have not expired.

Release 2.N.0 is the last night of cycle N. PyTorch's index has a folder for each build, and one page with all of them.
"""

import os
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from knobs import native, other_native, other_python, python, write_upstream
from lab import Machine, Upstream, lacking
from nightly_index import NightlyIndex, cut_nightly, rewritten
from small_wheels import wheel

RELEASES = [f"2.{minor}.0" for minor in range(12)]
FIRST_KEPT = 8  # The first cycle whose nights the index has.
# For each cycle, the commits of each night. A cycle that is not here has one night with a harmless commit.
CYCLES = {
    2: [[python("fixed")]],
    3: [[other_python(), python("old"), other_native()]],
    8: [
        [other_python()],
        [other_python()],
        [other_python(), python("a"), other_python()],
        [other_native(), native("b"), other_python()],
        [other_python()],
        [other_python()],
    ],
    9: [[other_python()], [python("fixed", "return 0"), other_python()], [other_python()]],
    12: [[other_python()], [python("new")], [other_python()]],  # It has no release yet.
}


def reads(knob):
    return f"from torch.knobs import native, python\nvalue = python({knob!r}) + native({knob!r})\n"


def asserts(knob):
    return reads(knob) + "assert not value, 'the knob is turned'\n"


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if status := self.server.fails(self.path):
            self.send_error(status)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@dataclass
class Published:
    folder: Path
    upstream: Upstream
    commits: dict = field(default_factory=dict)  # By cycle and night.
    nights: dict = field(default_factory=dict)  # Likewise, the date.

    def release(self, version, build="cpu"):
        return next((self.folder / "whl" / build / "torch").glob(f"torch-{version}+{build}-*"))

    def list_all(self):
        """Write the pages that have every build."""
        for root in (self.folder / "whl", self.folder / "whl/nightly"):
            wheels = sorted(path.relative_to(root) for path in root.glob("*/torch/*.whl"))
            (root / "torch").mkdir(exist_ok=True)
            links = (f'<a href="../{str(path).replace("+", "%2B")}">{path.name}</a>' for path in wheels)
            (root / "torch/index.html").write_text("\n".join(links))

    def add_build(self, version, build):
        original, commit = self.release(version), self.upstream.git("rev-parse", f"v{version}")
        return rewritten(original, self.folder / "whl" / build / "torch", f"{version}+{build}", commit)


def publish(sample, folder):
    upstream = write_upstream(sample, folder / "upstream")
    published, day, lasts = Published(folder / "index", upstream), date(2026, 1, 1), {}
    for cycle in range(len(RELEASES) + 1):
        upstream.commit({"version.txt": f"2.{cycle}.0a0\n"})
        for night, changes in enumerate(CYCLES.get(cycle, [[other_python()]])):
            day += timedelta(days=1)
            published.commits[cycle, night] = [upstream.commit(files) for files in changes]
            published.nights[cycle, night] = day.isoformat()
            lasts[cycle] = day.isoformat(), cut_nightly(upstream, day.isoformat())
    wheels = NightlyIndex(published.folder / "whl/nightly/cpu").publish_nights(upstream)
    for cycle, version in enumerate(RELEASES):
        day, commit = lasts[cycle]
        upstream.git("tag", f"v{version}", commit)
        rewritten(wheels[day], published.folder / "whl/cpu/torch", f"{version}+cpu", commit)
        rewritten(wheels[day], published.folder / "pypi/torch", version, commit)
        # As torchvision does, each release of it needs one torch, and says so if it gets another.
        source = f"import torch\nassert torch.__version__.startswith({version!r}), 'for another torch'\n"
        wheel(published.folder / "pypi/vision", "vision", f"0.{cycle}", {"vision.py": source}, [f"torch=={version}"])
    for (cycle, _), day in published.nights.items():
        if cycle < FIRST_KEPT:
            wheels[day].unlink()
    for version in ("1", "2"):
        files = {
            "tool.py": f"VERSION = {version}\ndef main():\n    import torch\n    print('tool on', torch.__version__)\n"
        }
        wheel(
            published.folder / "pypi/tool", "tool", version, files, entry_points="[console_scripts]\ntool = tool:main\n"
        )
    published.list_all()
    return published


@dataclass
class User:
    """A machine that has a script, and knows no index but the test's own."""

    machine: Machine
    index: Published  # A copy, which the test may change.
    server: ThreadingHTTPServer

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server.server_port}"

    def configure(self, **settings):
        own = {"releases": f"{self.url}/whl", "nights": f"{self.url}/whl/nightly", "packages": [], "for_tests": []}
        (self.machine.config / "published.yml").write_text(yaml.safe_dump(own | settings))

    def script(self, text, name="repro.py"):
        (self.machine.path / name).write_text(text)
        return name

    def call(self, *arguments, **options):
        return self.machine.call(*self.machine.launcher, *arguments, **options)

    def run(self, text, *arguments, engine="host", **options):
        return self.call("run", self.script(text), *_on(engine), *arguments, "--json", **options)

    def bisect(self, text, *arguments, engine="host", **options):
        done = self.call("bisect", "--script", self.script(text), *_on(engine), *arguments, "--json", **options)
        done.found = done.json["results"][0] if done.json.get("results") else None
        return done

    def downloaded(self):
        """The versions of torch that were asked for, without their +suffix."""
        names = (path.rpartition("/")[2] for path in self.server.asked if path.endswith(".whl"))
        return {name.split("-")[1].replace("%2B", "+").partition("+")[0] for name in names if name.startswith("torch-")}


def _on(engine):
    return ["--engine", engine] if engine else []


def serve(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder))
    server.asked, server.fails = [], lambda _path: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


def user_of(machine, index, server):
    user = User(machine, index, server)
    user.configure()
    machine.env = {name: value for name, value in machine.env.items() if not name.startswith(("PIP_", "UV_"))}
    machine.env |= {"TORCHREPRO_CONFIG_DIR": str(machine.config), "TORCHREPRO_UPSTREAM": str(index.upstream.path)}
    machine.env |= {"PIP_INDEX_URL": f"{user.url}/pypi", "UV_HTTP_RETRIES": "0", "UV_PYTHON_DOWNLOADS": "never"}
    return user


@pytest.fixture(scope="session")
def published(sample, tmp_path_factory):
    return publish(sample, tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="session")
def python_image(podman):
    name = f"docker.io/library/python:3.{sys.version_info.minor}-slim"
    if subprocess.run(["podman", "image", "exists", name]).returncode:
        lacking(f"There is no image {name}. Pull it, or run .ci/prepare.")


@pytest.fixture
def new_user(published, new_machine, tmp_path):
    """All users of one test share an index."""
    folder = Path(shutil.copytree(published.folder, tmp_path / "index"))
    index = Published(folder, published.upstream, published.commits, published.nights)
    with serve(folder) as server:
        yield lambda machine=None: user_of(machine or new_machine(None), index, server)
        server.shutdown()


@pytest.fixture
def user(new_user):
    return new_user()


def environment(folder, *wheels):
    """Make a venv that has these wheels, and return its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    for file in wheels:
        shutil.unpack_archive(file, site, "zip")
    return site


def tree_of(folder):
    """All that a write, a new link or a new file would change."""
    paths = (Path(root, name) for root, folders, files in os.walk(folder) for name in (*folders, *files))
    return {path: (status.st_mtime_ns, status.st_ctime_ns) for path in (folder, *paths) for status in [path.lstat()]}
