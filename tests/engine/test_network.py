"""A network with its own CA, package index and proxy, under real podman."""

import base64
import ssl
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import requests
import yaml

from direct import context_of
from lab import Upstream, outcomes
from torchrepro.engine.network import Network
from torchrepro.workspace.web import downloader

USER, PASSWORD = "builder-7", "p%40ss-of-the-index"
PROXY = "http://proxy-user:proxy-password@127.0.0.1:9"


class Index(SimpleHTTPRequestHandler):
    def do_GET(self):
        login = base64.b64encode(f"{USER}:{PASSWORD.replace('%40', '@')}".encode()).decode()
        if self.headers["Authorization"] == f"Basic {login}" or self.path.startswith("/open/"):
            super().do_GET()
        else:
            self.send_error(401)


def publish(folder, name):
    (folder / name).mkdir(parents=True)
    with zipfile.ZipFile(folder / name / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


@pytest.fixture
def index(tmp_path):
    """Behind TLS and a login. Nothing trusts its CA."""
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=index -keyout index.key -out index.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{make} {options}".split(), cwd=tmp_path, check=True, capture_output=True)
    for name in ("fortoolchain", "forcompile", "forsuite", "pytest"):
        publish(tmp_path / "served/simple", name)
    subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / "served/open/repository"], check=True)
    subprocess.run(["git", "-C", tmp_path / "served/open/repository", "update-server-info"], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "index.pem", tmp_path / "index.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=tmp_path / "served")) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        host = f"localhost:{server.server_port}"
        settings = {"ca_bundle": str(tmp_path / "ca.pem"), "pip_index": f"https://{USER}:{PASSWORD}@{host}/simple"}
        yield SimpleNamespace(url=f"https://{host}", settings=settings, ca=tmp_path / "ca.pem")
        server.shutdown()


def use_dockerfile(machine, sample, lines):
    """On top of the sample's toolchain, which has pip and git."""
    toolchain = machine.inspect("build", "--sha", sample.nights[-2])["image"]["toolchain"]
    (machine.config / "docker").mkdir()
    (machine.config / "docker/Dockerfile.mine").write_text(f"from {toolchain} as base\nFROM base\n{lines}\n")
    machine.configure(toolchain={"dockerfile": "Dockerfile.mine"})


def add_suite(machine, folder, **external):
    suite = Upstream(folder)
    folder.mkdir()
    suite.git("init", "--quiet")
    external |= {"repository": str(folder), "commit": suite.commit({"test_it.py": ""}), "paths": ["."]}
    (machine.config / "suites").mkdir()
    (machine.config / "suites/mine.yml").write_text(yaml.safe_dump({"external": external, "categories": {"cpu": {}}}))


def traces(machine, image, *texts):
    """Those that are in the image's settings, its history, or a file that a build could have written."""
    kept = machine.podman("inspect", image) + machine.podman("history", "--no-trunc", image)
    grep = f"grep -rhoFs {' '.join(f'-e {text}' for text in texts)} /etc /root /tmp /run /opt /torchrepro; true"
    kept += machine.podman("run", "--rm", "--http-proxy=false", image, "sh", "-c", grep)
    return [text for text in texts if text in kept]


def variables(machine, image):
    listing = machine.podman("inspect", "--format={{range .Config.Env}}{{println .}}{{end}}", image)
    return {line.partition("=")[0] for line in listing.splitlines()}


@pytest.fixture
def runner(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    yield machine
    images = [record["image"] for record in machine.records()[:0:-1] if record["image"]]
    if own := [name for image in images for name in (image["id"], image["toolchain"]) if name]:
        subprocess.run(["podman", "rmi", *dict.fromkeys(own)], capture_output=True)


def test_the_ca_and_the_index_serve_every_step_that_downloads_and_stay_out_of_what_is_kept(
    runner, sample, upstream, index, tmp_path
):
    fetch = f"python -c 'import urllib.request as r; r.urlopen(\"{index.url}/open/\")'"
    lines = f'RUN git ls-remote {index.url}/open/repository && {fetch}\nRUN ["pip", "install", "fortoolchain"]'
    use_dockerfile(runner, sample, lines)
    sha = upstream.commit(
        {".ci/pytorch/build.sh": ("pipefail", "pipefail\nenv\npip config list\npip install forcompile")}
    )
    assert "certificate" in runner.run("build", "--sha", sha, code=None).output

    runner.configure(**index.settings)
    add_suite(runner, tmp_path / "suite", pip=["forsuite"])
    built = runner.run("build", "--sha", sha, "--json")
    assert "Successfully installed forcompile" in built.stderr
    tested = runner.run("test", "--category=cpu", "--suite=mine", "--sha", sha, "--json", code=None)
    layer = tested.json["image"]["id"]
    runner.podman("run", "--rm", layer, "python", "-c", "import fortoolchain, forsuite")
    assert traces(runner, layer, USER, "ss-of-the-index", index.ca.read_text().split("\n")[2], str(index.ca)) == []
    assert variables(runner, layer) <= variables(runner, runner.records()[0]["image"]["id"])
    printed = built.output + tested.output + runner.run("build", "--dry-run", "--sha", sha).output
    assert USER not in printed
    found = subprocess.run(["grep", "-rlF", "-e", USER, "-e", PASSWORD, runner.home], capture_output=True, text=True)
    assert found.stdout == ""

    runner.configure(ca_bundle=None, pip_index=None)
    again = runner.inspect("build", "--sha", sha)
    assert (list(outcomes(again)), again["image"]["id"]) == (["verify"], built.json["image"]["id"])


def test_a_proxy_reaches_the_steps_and_no_image_or_log(runner, sample, upstream, index, tmp_path):
    use_dockerfile(runner, sample, f"ENV ftp_proxy=http://127.0.0.1:9\nRUN test $http_proxy # {tmp_path}")
    runner.env |= {"http_proxy": PROXY, "HTTPS_PROXY": PROXY, "all_proxy": PROXY, "no_proxy": "localhost"}
    runner.configure(http_proxy=True, **index.settings)
    add_suite(runner, tmp_path / "suite")
    # Python runs this on every start, so it tells what the install and the suite's layer were given.
    spy = "import os; os.environ.get('HTTPS_PROXY') and open('/proxied', 'a').write('x')"
    dockerfile = runner.config / "docker/Dockerfile.mine"
    dockerfile.write_text(f'{dockerfile.read_text()}RUN cd /opt/venv/lib/*/site-packages && echo "{spy}" > spy.pth\n')
    sha = upstream.commit({".ci/pytorch/build.sh": ("pipefail", "pipefail\nenv")})
    built = runner.run("build", "--sha", sha, "--json")
    assert "HTTPS_PROXY=http://***" in built.stderr
    assert "proxy-password" not in built.output
    reused = runner.inspect("build", "--reuse", "--sha", upstream.commit({"torch/new.py": ""}))["image"]
    layer = runner.test(sha, "--suite=mine", code=None)["image"]["id"]
    commit = built.json["image"]
    for image in (commit["toolchain"], commit["id"], reused["id"], layer):
        assert [name for name in variables(runner, image) if "proxy" in name.lower()] == []
        assert traces(runner, image, "proxy-user", "proxy-password") == []
    starts = [len(runner.podman("run", "--rm", image, "cat", "/proxied")) for image in (commit["id"], layer)]
    assert 0 < starts[0] < starts[1]


@pytest.mark.slow
def test_the_host_engine_takes_them_too(new_machine, upstream, index):
    machine = new_machine(upstream.path)
    machine.configure(**index.settings)
    download = "pipefail\nenv\npython -m pip download --dest /dev/shm/$$ forcompile\nrm -r /dev/shm/$$"
    done = machine.run(
        "build", "--engine=host", "--sha", upstream.commit({".ci/pytorch/build.sh": ("pipefail", download)})
    )
    assert "Successfully downloaded forcompile" in done.output
    assert USER not in done.output


def test_a_pull_request_gets_the_index_without_its_login(podman, new_machine, upstream, index):
    machine = new_machine(upstream.path)
    machine.configure(**index.settings)
    sha = upstream.commit({".ci/pytorch/build.sh": ("pipefail", "pipefail\ncat $PIP_CONFIG_FILE\nexit 1")})
    assert f"{index.url}/simple" in machine.run("build", "--untrusted", "--sha", sha, code=1).output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ca_bundle": "absent.pem"}, "absent.pem: No such file"),
        ({"ca_bundle": "."}, "Is a directory"),
        ({"ca_bundle": "config/platforms/sample.yml"}, "no certificate"),
        ({"ca_bundle": "../ca.key"}, "private key"),
        ({"pip_index": "me:hunter2@example.invalid/simple"}, "Expected an http(s) address"),
        ({"pip_index": "https://me:hunter2/x@example.invalid/simple"}, "percent-encoded"),
        ({"pip_index": "https://me:hunter2@example.invalid/a b"}, "Expected an http(s) address"),
    ],
)
def test_a_bad_setting_is_explained_and_its_login_is_not_shown(machine, sample, index, settings, message):
    machine.configure(**settings)
    output = machine.run("build", "--dry-run", "--sha", sample.nights[-1], code=2).output
    assert message in output
    assert "hunter2" not in output


def test_a_proxy_among_the_build_variables_is_not_in_the_image(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    machine.configure(build={"env": {"https_proxy": "http://me:hunter2@127.0.0.1:9"}})
    image = machine.inspect("build", "--sha", upstream.commit())["image"]["id"]
    assert "hunter2" not in machine.podman("inspect", image)


@pytest.mark.parametrize("start", ["FROM debian", "FROM --platform=linux/amd64 \\\n  debian", "from debian \\\n  AS a"])
def test_the_settings_are_declared_after_the_whole_from_instruction(start):
    declared = Network(pip_index="https://localhost/").declared_in(f"{start}\nRUN true\n".encode()).decode()
    assert declared.startswith(f"{start}\nARG PIP_CONFIG_FILE=")


def test_doctor_names_an_unusable_bundle(podman, new_machine):
    machine = new_machine()
    machine.configure(ca_bundle="absent.pem")
    assert "ca_bundle: cannot read" in machine.run("doctor", code=3).output


@pytest.mark.parametrize("is_usual", [False, True])
def test_our_own_downloads_trust_the_bundle_and_the_usual_authorities(machine, index, is_usual):
    bundles = [str(index.ca), requests.utils.DEFAULT_CA_BUNDLE_PATH]
    ours, machine.env["REQUESTS_CA_BUNDLE"] = bundles[::-1] if is_usual else bundles
    machine.configure(ca_bundle=ours)
    with context_of(machine) as context:
        assert downloader(context, "").read(f"{index.url}/open/repository/HEAD", 100).startswith(b"ref: ")
