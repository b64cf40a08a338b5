"""Small wheels, images that have them installed, and an index that lists them."""

import base64
import hashlib
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from direct import context_of
from torchrepro.images.scripts import script_placement
from torchrepro.model.plan import Mount, Needs, Step
from torchrepro.util.process import Watch


def wheel(folder, name, version, files=None, requires=(), tag="py3-none-any", entry_points=""):
    """By default it holds one module, whose `VERSION` is its version."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {
        **({f"{name}.py": f"VERSION = '{version}'\n"} if files is None else files),
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{stem}.dist-info/entry_points.txt": entry_points,
    }
    record = [f"{path},sha256={_hash(text)},{len(text)}" for path, text in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "\n".join([*record, f"{stem}.dist-info/RECORD,,"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return folder / f"{stem}-{tag}.whl"


def _hash(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def image_with(machine, engine, base, folder):
    """The id of an image that is `base`, and the wheels of `folder` as pip installs them."""
    mount = Mount("source", "/wheels")
    wheels = [f"{mount.target}/{file.name}" for file in folder.glob("*.whl")]
    with context_of(machine, engine=engine) as context:
        image = context.prepare_engine().find(base)
        argv = ("python", "-m", "pip", "install", "--no-index", "--no-deps", "--ignore-installed", *wheels)
        step = Step(name="pip", kind="verify", image=image.id, argv=argv, needs=Needs(timeout=120, mounts=(mount,)))
        placement = script_placement(context, "pip", {"source": folder}, keep=True)
        assert context.prepare_engine().run(step, placement, Watch(folder / "log")) == 0, (folder / "log").read_text()
        return context.engine.snapshot(placement, image.labels, 0).id


@contextmanager
def serve_index(folder, login):
    """It has a page for each folder, and wants the login for each request. Yields its address, and the paths asked."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.headers["Authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}":
                super().do_GET()
            else:
                self.send_error(401)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
