"""The HTTP routes."""

import asyncio
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tfmcache.server import messages
from tfmcache.server.dispatcher import Dispatcher
from tfmcache.server.guard import Guard
from tfmcache.server.messages import Operation, Refusal, Result
from tfmcache.server.metrics import Metrics
from tfmcache.server.settings import MAX_BODY_BYTES

_RETRY = [(b"retry-after", b"1")]
_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 429: _RETRY, 503: _RETRY}


class _Json(Response):
    """Without the header handling that makes Starlette's own slow to build."""

    background = None

    def __init__(self, content: Any, status: int = 200) -> None:
        self.body, self.status_code = to_json(content, inf_nan_mode="null"), status
        self.raw_headers = [
            (b"content-length", b"%d" % len(self.body)),
            (b"content-type", b"application/json"),
        ]
        self.raw_headers += _HEADERS.get(status, ())


def _respond(result: Result) -> Response:
    content = result.copy()
    return _Json(content, content.pop("status"))


async def _refused(_: object, refusal: Any) -> Response:
    """Bad input gets one line that names the field. FastAPI's own answer repeats the whole input."""
    if isinstance(refusal, Refusal):
        return _respond(refusal.result)
    error = refusal.errors()[0]
    place = ".".join(str(part)[:80] for part in error["loc"]) or "body"
    return _Json({"detail": f"{place}: {error['msg'].removeprefix('Value error, ')}"}, 422)


async def _read_body(receive: Receive) -> bytearray:
    """Not FastAPI's `max_body_size`, whose refusal is neither JSON nor names the limit."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, f"a body holds at most {MAX_BODY_BYTES:,} bytes")
        if not message.get("more_body"):
            return body
    raise Refusal(400, "the body was cut short")


class _Front:
    """Guards and counts every request. It calls the POST routes itself: FastAPI's layers are slow."""

    def __init__(self, api: FastAPI, guard: Guard, metrics: Metrics) -> None:
        self.api, self.guard, self.metrics = api, guard, metrics
        self.posts = {
            route.path: (
                get_type_hints(route.endpoint)["body"].__pydantic_validator__.validate_json,
                route.endpoint,
            )
            for route in api.routes
            if isinstance(route, APIRoute) and route.methods == {"POST"}
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (response := await self._route(scope, receive)):
            self.metrics.requests[response.status_code] += 1
            return await response(scope, receive, send)

        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.requests[message["status"]] += 1
            await send(message)

        await self.api(scope, receive, counting_send)

    async def _route(self, scope: Scope, receive: Receive) -> Response | None:
        try:
            self.guard.check(scope)
            if scope["method"] != "POST" or scope["path"] not in self.posts:
                return None
            validate, endpoint = self.posts[scope["path"]]
            return await endpoint(validate(await _read_body(receive)))
        except (Refusal, ValidationError) as refusal:
            return await _refused(scope, refusal)
        except asyncio.CancelledError:  # by a stop that has waited long enough
            return _Json({"detail": "the server is stopping"}, 503)


def create_app(dispatcher: Dispatcher, token: str | None = None) -> ASGIApp:
    app = FastAPI(
        title="tfmcache",
        version=version("tfmcache"),
        lifespan=lambda _: dispatcher.running(),
        exception_handlers={Refusal: _refused, RequestValidationError: _refused},
        # Guard checks the token; this only gives the OpenAPI page its Authorize button.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
        redoc_url=None,
    )
    guard, metrics = Guard(token), Metrics(dispatcher.queues)

    async def submit(operations: Sequence[Operation]) -> list[Result]:
        start, results = time.perf_counter(), []
        for index, future in enumerate(dispatcher.submit(operations)):
            results.append(await future)
            metrics.operations[operations[index].op, results[-1]["status"]] += 1
        metrics.seconds.observe(time.perf_counter() - start)
        return results

    async def answer(operation: Operation) -> Response:
        return _respond((await submit([operation]))[0])

    @app.post("/predict", response_model=messages.Prediction | messages.Forecast)
    async def predict(body: messages.Predict) -> Response:
        """The answer for a row, and the id to send its label with. A new name starts a stream."""
        return await answer(body)

    @app.post("/label", response_model=messages.Receipt)
    async def label(body: messages.Label) -> Response:
        """Learn a predicted row. Labels may come in any order, and a repeat is applied once."""
        return await answer(body)

    @app.post("/learn", response_model=messages.Receipt)
    async def learn(body: messages.Learn) -> Response:
        """Learn a row that comes with its label. A new name starts a stream; a key makes a repeat safe."""
        return await answer(body)

    @app.post("/batch")
    async def batch(body: messages.Operations) -> Response:
        """Operations on any streams, in order. In a well-formed batch each succeeds or fails alone."""
        results = await submit(body.operations)
        return _Json({"failed": sum(result["status"] != 200 for result in results), "results": results})

    @app.get("/streams", response_model=messages.StreamPage)
    async def list_streams(after: str = "", limit: Annotated[int, Query(ge=1, le=1000)] = 1000) -> Response:
        """Streams by name, a page at a time."""
        pages = await dispatcher.ask_all("page", after, limit + 1)
        found = sorted((stream for page in pages for stream in page), key=lambda stream: stream["name"])
        last = found[limit - 1]["name"] if len(found) > limit else None
        return _Json({"streams": found[:limit], "next": last})

    @app.get("/streams/{name:path}", response_model=messages.StreamInfo)
    async def inspect_stream(name: messages.Name) -> Response:
        return await answer(messages.Inspect(name))

    @app.delete("/streams/{name:path}")
    async def delete_stream(name: messages.Name) -> Response:
        """Forget a stream and its waiting rows."""
        return await answer(messages.Delete(name))

    @app.get("/health")
    async def health(request: Request) -> Response:
        """200 when every shard answers, can write, and has no damaged stream."""
        queues = dispatcher.queues
        problems = [f"shard {i}: {problem}" for i, queue in enumerate(queues) if (problem := queue.problem())]
        if not problems:
            return _Json({"status": "ok"})
        names = [name for queue in queues for name in queue.report.damaged]
        private = {"damaged": names} if guard.admits(request.scope) else {}
        return _Json({"status": "unhealthy", "detail": "; ".join(problems), **private}, 503)

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return _Front(app, guard, metrics)
