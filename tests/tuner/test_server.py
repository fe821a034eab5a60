"""A real server on the loopback address."""

import http.client
import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import msgspec
import pytest

import doccc
from doccc.tuner.client import Client, Unanswered
from doccc.tuner.connections import MOST_CONNECTIONS
from doccc.tuner.limits import Limits
from tests.directives.support import drawn, error_of, layers
from tests.tuner import tasks
from tests.tuner.support import ARCH, product, put_result, request_of, variants

MAP = """
x = memory(f32[{size}])
y = memory(f32[{size}])
with region():
  for i in grid({size}):
    y[i] = {value}"""


def call(server, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def body_of(text=None, size=8, value="x[i]", **changes):
    request = {"target": "cpu", "chips": [{"arch": ARCH}], "ir_version": 1}
    request |= {
        "regions": [text or MAP.format(size=size, value=value)],
        "program": [{"region": 0, "buffers": [0, 1]}],
    }
    return json.dumps(request | changes)


def test_a_build_has_the_server_measure_and_later_ones_only_ask(serve, store):
    server, x = serve(), drawn((7, 5, 32))
    unknown = doccc.compile(layers(), tuner=server.url)
    tuned = doccc.compile(layers(), tuner=server.url, tune=0.001)
    later = doccc.compile(layers(), tuner=server.url)

    accounts = [model.report["tuner"] for model in (unknown, tuned, later)]
    assert [(account["requests"], account["measured"]) for account in accounts] == [(1, 0), (1, 3), (1, 0)]
    outcomes = [[each["outcome"] for each in account["outcomes"]] for account in accounts]
    assert outcomes == [["unknown"] * 3, ["tuned"] * 3, ["tuned"] * 3]
    assert len({(e["url"], e["sha256"]) for account in accounts for e in account["exchanges"]}) == 1
    assert variants(later) == variants(tuned)
    assert error_of(later(x), layers(), x) < 1e-5
    assert not store.path.exists()


@pytest.mark.nvcc
def test_a_machine_with_no_gpu_gets_what_was_measured_on_one(serve, store):
    server = serve()
    put_result(server.store, product(), device="a GPU", target="cuda", arch="sm_90a", columns=32, resident=1)
    model = doccc.compile(product(), target="cuda", arch="sm_90a", tuner=server.url)
    assert [(variant["source"], variant["parameters"]["columns"]) for variant in variants(model)] == [
        ("tuned", 32)
    ]
    assert model.report["tuner"]["outcomes"][0]["device"] == "a GPU"


def test_sixteen_clients_at_once_each_get_their_own_answer(serve):
    server = serve()
    requests = [msgspec.json.encode(request_of(product(40 + n))) for n in range(16)]

    def ask(n):
        put_result(server.store, product(40 + n), rows=n + 1)
        (region,) = Client(server.url).look_up(requests[n]).chips[0].regions
        return region.results[0].source, region.results[0].schedule.parameters["rows"]

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, range(16))) == [("tuned", n + 1) for n in range(16)]


def test_a_server_that_is_killed_in_a_search_keeps_what_it_measured(serve, tmp_path):
    server, request = (
        serve(env={**os.environ, "TMPDIR": str(tmp_path)}),
        msgspec.json.encode(request_of(layers())),
    )

    def kill_once_it_has_written(_):
        if server.store.devices(ARCH):
            server.process.kill()

    with pytest.raises(Unanswered):
        Client(server.url).tune(request, 3000, kill_once_it_has_written)
    regions = Client(serve().url).look_up(request).chips[0].regions
    assert [region.results[0].source for region in regions] == ["tuned"] * 3


def test_requests_past_a_limit_or_with_no_sense_are_refused(serve):
    server, limits = serve(), Limits()
    wide = " * ".join(["(i + 1)"] * 40)
    refusals = [
        (413, "size of the request", "/v1/schedules", None),
        (413, "length of a region", "/v1/schedules", body_of(value="x[i]" + " " * limits.region_characters)),
        (413, "depth", "/v1/schedules", body_of(value="exp(" * 150 + "x[i]" + ")" * 150)),
        (413, "distinct regions", "/v1/schedules", body_of(regions=["x"] * (limits.regions + 1))),
        (413, "bytes of memory", "/v1/jobs?seconds=1", body_of(size=1 << 33)),
        (413, "seconds", "/v1/jobs?seconds=1e9", body_of()),
        (422, "seconds", "/v1/jobs?seconds=-1", body_of()),
        (422, "product of indices", "/v1/schedules", body_of(value=f"x[{wide}]")),
        (413, "size of a buffer", "/v1/schedules", body_of(size=1 << 70)),
        (422, "cannot be read", "/v1/schedules", body_of("import os")),
        (
            422,
            "scheduled",
            "/v1/schedules",
            body_of(MAP.format(size=8, value="x[i]") + "\n  for j in serial(2):\n   z = local(f32[1])"),
        ),
        (422, "version 1 of the IR", "/v1/schedules", body_of(ir_version=2)),
        (422, "not in the request", "/v1/schedules", body_of(program=[{"region": 1, "buffers": []}])),
        (422, "no architecture", "/v1/schedules", body_of(chips=[{"arch": "-fplugin=x"}])),
        (422, "cannot be understood", "/v1/schedules", "{"),
    ]
    for status, cause, path, body in refusals:
        headers = {} if body else {"Content-Length": limits.request_bytes + 1}
        found, reply = call(server, "POST", path, body, **headers)
        assert (found, cause in reply["detail"]) == (status, True), reply
    assert call(server, "POST", "/v1/schedules", body_of())[0] == 200
    assert call(server, "GET", "/v1/limits") == (200, msgspec.to_builtins(limits))


def test_a_region_that_leaves_its_buffers_is_never_compiled(serve):
    server = serve(env={**os.environ, "CXX": "a compiler that is not there"})
    answer = Client(server.url).tune(body_of(value="x[i + 1]").encode(), 1, lambda _: None)
    assert "goes outside" in answer.chips[0].regions[0].refusal
    assert (answer.measured, answer.warnings) == (0, ())


def test_a_full_queue_refuses_until_a_job_is_cancelled(serve, tmp_path):
    server = serve(env={**os.environ, "TMPDIR": str(tmp_path)})
    request = msgspec.json.encode(request_of(layers()))
    replies = [call(server, "POST", "/v1/jobs?seconds=3000", request) for _ in range(Limits().queue + 1)]
    assert [status for status, _ in replies] == [202] * Limits().queue + [429]
    path = f"/v1/jobs/{replies[1][1]['id']}"
    assert call(server, "GET", path)[1]["state"] == "queued"
    assert call(server, "DELETE", path)[1]["error"] == "the job was cancelled"
    assert call(server, "POST", "/v1/jobs?seconds=1", request)[0] == 202
    assert call(server, "DELETE", f"/v1/jobs/{replies[0][1]['id']}")[1]["state"] == "failed"
    assert tasks.eventually(
        lambda: call(server, "GET", f"/v1/jobs/{replies[2][1]['id']}")[1]["state"] == "running"
    )
    assert call(server, "GET", "/v1/jobs/0")[0] == 404


STALLS = (
    b"",
    b"GET /v1/limits HTTP/1.1\r\nHo",
    b"POST /v1/schedules HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    b"GET /v1/limits HTTP/1.1\r\nHost: localhost\r\n\r\nG",
)


def stalled(stack, server, count):
    """Connections that send nothing, half a head, half a body, or a request and the start of another."""
    address = urlsplit(server.url)
    lines = []
    for number in range(count):
        lines.append(stack.enter_context(socket.create_connection((address.hostname, address.port), 60)))
        lines[-1].sendall(STALLS[number % len(STALLS)])
    return lines


def wait_until_closed(line):
    with suppress(ConnectionResetError):
        while line.recv(4096):
            pass


def test_idle_connections_make_room_for_others(serve):
    server = serve(request_seconds=3600, stderr=subprocess.PIPE)
    with ExitStack() as stack:
        oldest, *_ = stalled(stack, server, MOST_CONNECTIONS + 50)
        assert call(server, "POST", "/v1/schedules", body_of())[0] == 200
        wait_until_closed(oldest)
    server.process.kill()
    assert server.process.stderr.read() == ""


def test_idle_connections_time_out(serve):
    server = serve(request_seconds=1)
    with ExitStack() as stack:
        for line in stalled(stack, server, len(STALLS)):
            wait_until_closed(line)
    assert call(server, "GET", "/v1/limits")[0] == 200


def test_a_token_is_needed_beyond_loopback_and_is_then_checked(serve, cli, monkeypatch):
    refused = cli("tuner", "serve", "--host", "0.0.0.0")
    assert (refused.status, "DOCCC_TUNER_TOKEN" in refused.err) == (2, True)

    client = Client(serve(env={**os.environ, "DOCCC_TUNER_TOKEN": "right"}).url)
    for token in ("", "wrong"):
        monkeypatch.setenv("DOCCC_TUNER_TOKEN", token)
        with pytest.raises(Unanswered, match="401"):
            client.look_up(body_of().encode())
    monkeypatch.setenv("DOCCC_TUNER_TOKEN", "right")
    assert len(client.look_up(body_of().encode()).chips) == 1


def test_the_api_describes_itself_and_web_pages_are_kept_out(serve):
    server = serve()
    _, description = call(server, "GET", "/openapi.json")
    assert set(description["paths"]) == {"/v1/limits", "/v1/schedules", "/v1/jobs", "/v1/jobs/{name}"}
    named = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(description)))
    assert {"Request", "Answer", "Job"} <= named <= set(description["components"]["schemas"])
    assert call(server, "GET", "/v1/limits", Origin="http://page.test")[0] == 403
    assert call(server, "GET", "/v1/limits", Host="page.test")[0] == 403
