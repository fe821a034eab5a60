"""A build goes on with defaults, whatever a server does."""

import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from doccc.tuner import client
from tests.tuner.support import ARCH, product


@pytest.fixture
def pretending():
    """Serves `reply(handler)` on the loopback address, and gives the URL."""
    servers = []

    def start(reply):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with suppress(OSError):
                    reply(self)

            do_GET = do_DELETE = do_POST

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def sends(body, status=200, headers=""):
    text = body if isinstance(body, str) else json.dumps(body)
    return lambda handler: handler.wfile.write(f"HTTP/1.0 {status} x\r\n{headers}\r\n{text}".encode())


def advises(recipe="panels", sizes=(), **parameters):
    result = {
        "source": "tuned",
        "schedule": {"recipe": recipe, "parameters": parameters},
        "gain": 2,
        "sizes": sizes,
    }
    return sends({"chips": [{"device": None, "regions": [{"hash": "0" * 16, "results": [result]}]}]})


def trickles(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    while True:
        handler.wfile.write(b" ")
        time.sleep(0.05)


def assert_built_with_defaults(cli, url, cause, *words):
    onnx.save(product(), "m.onnx")
    done = cli("compile", "m.onnx", "--arch", ARCH, "--tuner", url, *words)
    assert done.status == 0
    assert done.err.startswith(f"warning: the tuner at {url} ")
    assert cause in done.err
    assert done.err.removesuffix("\n").isprintable()
    report = json.loads(cli("explain", "m.so", "--json").out)
    assert (report["regions"][0]["variants"][0]["source"], report["tuner"]["requests"]) == ("default", 1)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (sends("<html>"), "cannot be read"),
        (sends("[" * 100_000), "cannot be read"),
        (sends({"chips": []}), "for another program"),
        (sends({"detail": "busy\x1b[2J"}, 429), "status 429: busy"),
        (sends("", 307, "Location: /elsewhere\r\n"), "status 307"),
        (lambda handler: None, "gave no schedules"),
        (advises(block_rows=10**15), "block_rows must be from 1 to 8"),
        (advises(rows="system()"), "cannot be read"),
        (advises(rows=[1]), "rows must be an integer"),
        (advises("winograd"), "it needs a float32 convolution"),
        (advises("#include\n"), "illegal schedules for 1 regions"),
        (advises(sizes=[[[0], 1, 2]]), "a dimension that is not there"),
    ],
)
def test_nonsense(cli, pretending, reply, cause):
    assert_built_with_defaults(cli, pretending(reply), cause)


def test_a_server_that_is_down(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert_built_with_defaults(cli, f"http://127.0.0.1:{unheard.getsockname()[1]}", "refused")


def test_a_server_that_never_finishes_its_answer(cli, pretending, monkeypatch):
    monkeypatch.setattr(client, "REPLY_SECONDS", 0.5)
    assert_built_with_defaults(cli, pretending(trickles), "did not answer within 0.5 s")


def test_a_server_that_never_finishes_its_headers(pretending, monkeypatch):
    monkeypatch.setattr(client, "REPLY_SECONDS", 0.5)
    has_given_up = threading.Event()

    def reply(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nServer: ")
        while not has_given_up.wait(0.05):
            handler.wfile.write(b"x")

    with pytest.raises(client.Unanswered, match="did not answer within"):
        client.Client(pretending(reply)).look_up(b"{}")
    has_given_up.set()


def test_a_reply_is_cut_off_at_the_limit(pretending):
    def reply(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(b" " * (1 << 20))

    with pytest.raises(client.Unanswered, match="cannot be read"):
        client.Client(pretending(reply)).look_up(b"{}")


def test_requests_go_through_the_environments_proxy(pretending, monkeypatch):
    def refuses(name):
        return lambda handler: sends({"detail": f"the {name} got {handler.path}"}, 429)(handler)

    url = pretending(refuses("server"))
    monkeypatch.setenv("HTTP_PROXY", pretending(refuses("proxy")))
    with pytest.raises(client.Unanswered, match=f"the proxy got {url}/v1/schedules"):
        client.Client(url).look_up(b"{}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with pytest.raises(client.Unanswered, match="the server got /v1/schedules"):
        client.Client(url).look_up(b"{}")


@pytest.mark.parametrize("state", ["queued", "running"])
def test_a_job_that_never_ends_is_cancelled(cli, pretending, monkeypatch, state):
    monkeypatch.setattr(client, "OVERTIME_SECONDS", 0.1)
    methods = []

    def reply(handler):
        methods.append(handler.command)
        sends({"id": "0" * 32, "state": state})(handler)

    assert_built_with_defaults(cli, pretending(reply), f"has been {state} for too long", "--tune", 0.1)
    assert (methods[0], methods[-1]) == ("POST", "DELETE")
