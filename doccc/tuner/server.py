"""The tuner over HTTP."""

import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

import fastapi
import msgspec
import uvicorn
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from starlette.requests import ClientDisconnect

from doccc.errors import InputError
from doccc.tuner import service
from doccc.tuner.client import TOKEN_VARIABLE
from doccc.tuner.connections import MOST_CONNECTIONS, Connection
from doccc.tuner.jobs import Jobs, QueueFull
from doccc.tuner.limits import Limits, PastLimit, admit, within
from doccc.tuner.messages import Answer, Job, Refusal, Request
from doccc.tuner.proxy_benchmark import instances_of, memory_bytes
from doccc.tuner.store import Store, StoreError
from doccc.tuner.workload import workload_of
from doccc.version import VERSION

T = TypeVar("T")

_REFERENCE = "#/components/schemas/{name}"
_MOST_TASKS = 2 * MOST_CONNECTIONS  # those of dropped connections take a while to end


def serve(
    host: str, port: int, store: Store, cluster: str | None, token: str, announce: Callable[[str], None]
) -> None:
    """Runs until it is interrupted. `announce` is told the URL, once connections are taken."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (token or _is_loopback(str(address[0]))):
            raise InputError(f"other machines could reach {host}, so it needs a token: set {TOKEN_VARIABLE}")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error
    with listener:
        store.prepare()
        app = make_app(store, cluster, token, Limits())
        name, port = listener.getsockname()[:2]
        announce(f"http://[{name}]:{port}" if family == socket.AF_INET6 else f"http://{name}:{port}")
        config = uvicorn.Config(
            app, http=Connection, ws="none", log_level="warning", limit_concurrency=_MOST_TASKS
        )
        uvicorn.Server(config).run([listener])


def make_app(store: Store, cluster: str | None, token: str, limits: Limits) -> fastapi.FastAPI:
    jobs = Jobs(store, cluster, limits.queue)

    @asynccontextmanager
    async def lifespan(_: fastapi.FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(jobs.close)

    app = fastapi.FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)

    @app.middleware("http")
    async def guard(
        call: fastapi.Request, proceed: Callable[[fastapi.Request], Awaitable[fastapi.Response]]
    ) -> fastapi.Response:
        return _unauthorized(call, token) or await proceed(call)

    @app.get("/v1/limits", openapi_extra=_described(Limits))
    def get_limits() -> fastapi.Response:
        """The most that this server takes."""
        return _reply(limits)

    @app.post("/v1/schedules", openapi_extra=_described(Answer, takes=Request))
    async def look_up(call: fastapi.Request) -> fastapi.Response:
        """Answers from the store, at once."""
        body = await _body(call, limits)
        return _reply(
            await run_in_threadpool(lambda: _understood(service.answer, _admitted(body, limits), store))
        )

    @app.post("/v1/jobs", status_code=202, openapi_extra=_described(Job, takes=Request, status=202))
    async def add_job(
        call: fastapi.Request, seconds: Annotated[float, fastapi.Query(gt=0, allow_inf_nan=False)]
    ) -> fastapi.Response:
        """Queues a search. Ask after the job until it is done: one that no one follows is cancelled."""
        within("the number of seconds", seconds, limits.seconds)
        request = await run_in_threadpool(_admitted, await _body(call, limits), limits)
        within(
            "the bytes of memory", await run_in_threadpool(_understood, _memory, request), limits.memory_bytes
        )
        return _reply(jobs.add(request, seconds), 202)

    @app.get("/v1/jobs/{name}", openapi_extra=_described(Job))
    def get_job(name: str) -> fastapi.Response:
        """A job's progress, and in the end its answer."""
        return _job(jobs.find, name)

    @app.delete("/v1/jobs/{name}", openapi_extra=_described(Job))
    def cancel_job(name: str) -> fastapi.Response:
        """Ends a job. What it has measured stays in the store."""
        return _job(jobs.cancel, name)

    _refuse(app, InputError, 422)
    _refuse(app, ClientDisconnect, 408, "the request did not arrive in time")
    _refuse(app, PastLimit, 413)
    _refuse(app, StoreError, 500)
    _refuse(app, QueueFull, 429, f"the queue is full, with {limits.queue} jobs")
    _refuse(app, RequestValidationError, 422, "seconds must be a positive number")
    app.openapi = lambda: _description(app)  # type: ignore[method-assign]
    return app


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _unauthorized(call: fastapi.Request, token: str) -> fastapi.Response | None:
    if token:
        given = call.headers.get("authorization", "").encode("latin-1")
        if not secrets.compare_digest(given, f"Bearer {token}".encode()):
            return _reply(Refusal(f"it needs the right token, in {TOKEN_VARIABLE}"), 401)
    # With no token, a web page that a browser on this machine has open must not get through.
    elif "origin" in call.headers or not _is_loopback(call.url.hostname or ""):
        return _reply(Refusal("with no token, it serves only programs that name a loopback address"), 403)
    return None


async def _body(call: fastapi.Request, limits: Limits) -> bytes:
    within("the size of the request", int(call.headers.get("content-length", 0)), limits.request_bytes)
    body = bytearray()
    async for chunk in call.stream():
        body += chunk
        within("the size of the request", len(body), limits.request_bytes)
    return bytes(body)


def _admitted(body: bytes, limits: Limits) -> Request:
    request = _understood(msgspec.json.Decoder(Request).decode, body)
    _understood(admit, request, limits)
    return request


def _understood(function: Callable[..., T], *arguments: object) -> T:
    """The passes count on regions as a compiler forms them, and may trip in any way over others."""
    try:
        return function(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the request cannot be understood: {type(error).__name__}: {error}") from error


def _memory(request: Request) -> int:
    return memory_bytes(instances_of(request, [workload_of(text) for text in request.regions]))


def _job(act: Callable[[str], Job], name: str) -> fastapi.Response:
    try:
        return _reply(act(name))
    except KeyError:
        return _reply(Refusal("there is no such job"), 404)


def _reply(value: msgspec.Struct, status: int = 200) -> fastapi.Response:
    return fastapi.Response(msgspec.json.encode(value), status, media_type="application/json")


def _refuse(app: fastapi.FastAPI, kind: type[Exception], status: int, cause: str = "") -> None:
    app.add_exception_handler(kind, lambda _, error: _reply(Refusal(cause or str(error)), status))


def _described(gives: type, takes: type | None = None, status: int = 200) -> dict[str, Any]:
    """FastAPI cannot describe msgspec's types itself."""

    def content(kind: type) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}}}

    refused = {"description": "Refused", **content(Refusal)}
    responses = {str(status): content(gives), "4XX": refused}
    return {"responses": responses} | ({"requestBody": {"required": True, **content(takes)}} if takes else {})


def _description(app: fastapi.FastAPI) -> dict[str, Any]:
    description = get_openapi(title="doccc tuner", version=VERSION, routes=app.routes)
    _, schemas = msgspec.json.schema_components([Request, Job, Limits, Refusal], ref_template=_REFERENCE)
    schemas["HTTPValidationError"] = schemas["Refusal"]  # FastAPI's name for one that it raises itself
    token = {"token": {"type": "http", "scheme": "bearer"}}
    return description | {
        "components": {"schemas": schemas, "securitySchemes": token},
        "security": [{}, {"token": []}],
    }
