"""Servers on loopback for the HTTP client: scripted answers, TLS from a private CA, and a proxy."""

import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

# It means this host, but is not known as loopback, so requests to it go through the proxy.
BEHIND_PROXY = "service.localhost"


@contextmanager
def _serve(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def serve_answers(*answers):
    """Give these (status, body, headers) in turn, and then 200. None hangs up after it has read the request."""
    server = SimpleNamespace(answers=list(answers), requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(
                SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
            )
            answer = server.answers.pop(0) if server.answers else (200, "{}", {})
            if answer:
                self.send_response(answer[0])
                for name, value in answer[2].items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer[1].encode())

        do_POST = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    with _serve(Handler) as port:
        server.url = f"http://127.0.0.1:{port}"
        yield server


def _forward(client, port):
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        while True:
            for source in select.select([client, server], [], [])[0]:
                data = source.recv(2**16)
                if not data:
                    return
                (server if source is client else client).sendall(data)


class PrivateNetwork(ExitStack):
    """Nothing trusts its CA, whose certificate is the file `ca`. Its servers stop when the block ends."""

    def __init__(self, folder):
        super().__init__()
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for options in (
            "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
            f" -addext subjectAltName=IP:127.0.0.1,DNS:{BEHIND_PROXY} -addext basicConstraints=CA:FALSE",
        ):
            subprocess.run(f"{make} {options}".split(), cwd=folder, check=True, capture_output=True)
        self.ca = folder / "ca.pem"
        self.tunnels = []  # HOST:PORT of each connection through the proxy.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(folder / "server.pem", folder / "server.key")

    def behind_tls(self, url, host="127.0.0.1"):
        """Put TLS in front of a plain server on loopback, and return the URL to use in its place."""
        parts, tls = urlsplit(url), self._tls

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError):
                    _forward(tls.wrap_socket(self.request, server_side=True), parts.port)

        return parts._replace(scheme="https", netloc=f"{host}:{self.enter_context(_serve(Handler))}").geturl()

    def start_proxy(self):
        """Return the URL of a proxy that leads every host's name to loopback."""
        tunnels = self.tunnels

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                tunnels.append(self.path)
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                _forward(self.connection.dup(), int(self.path.rpartition(":")[2]))

        return f"http://127.0.0.1:{self.enter_context(_serve(Handler))}"
