"""What the SDKs' tests share. Nothing here sets E2B's variables: `coppice env` has."""

import os
import subprocess
import time

import pytest
from e2b import Sandbox


@pytest.fixture
def create():
    made = []

    def create(*template, **options):
        made.append(Sandbox.create(*template, **{"timeout": 1200, "request_timeout": 600, **options}))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(timeout=3600, envs={"OF_SANDBOX": "set"}, request_timeout=600) as sandbox:
        yield sandbox


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, timeout=300, **options).stdout.strip()


def coppice(*arguments):
    return subprocess.run([os.environ["COPPICE"], *arguments], check=True, capture_output=True, text=True).stdout


def until(holds):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 300
    while not (value := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def serve(sandbox, port, tls=False):
    """Starts a server that answers with the request's Host."""
    program = f"""
import http.server, ssl
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str((self.headers["host"], "e2b-traffic-access-token" in self.headers)).encode())
server = http.server.HTTPServer(("127.0.0.1", {port}), Handler)
if {tls}:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("pair.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()"""
    sandbox.files.write(f"{port}.py", program)
    sandbox.commands.run(f"python3 {port}.py", background=True, timeout=0).disconnect()
    sh(sandbox, f"until ss -ltn | grep -q :{port}; do sleep 0.2; done")


def curl(url, *options):
    """Returns the status, the HTTP version and the body."""
    reply = subprocess.check_output(["curl", "-sS", "-w", "\n%{http_code} %{http_version}", *options, url], text=True)
    body, _, last = reply.rpartition("\n")
    return int(last.split()[0]), last.split()[1], body
