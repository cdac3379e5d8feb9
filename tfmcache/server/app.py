"""The HTTP routes."""

import time
from collections.abc import Callable, Coroutine, Sequence
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from tfmcache.server import messages
from tfmcache.server.dispatcher import Dispatcher
from tfmcache.server.guard import Guard
from tfmcache.server.messages import Operation, Refusal, Result
from tfmcache.server.metrics import Metrics
from tfmcache.server.settings import MAX_BODY_BYTES


def _json(content: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(to_json(content), status, headers, "application/json")


def _respond(result: Result) -> Response:
    return _json({key: value for key, value in result.items() if key != "status"}, result["status"])


async def _refused(_: Request, refusal: Any) -> Response:
    return _respond(refusal.result)


async def _invalid(_: Request, invalid: Any) -> Response:
    """One line that names the field. FastAPI's own answer repeats the whole input."""
    error = invalid.errors()[0]
    place = ".".join(str(part)[:80] for part in error["loc"]) or "body"
    return _json({"detail": f"{place}: {error['msg'].removeprefix('Value error, ')}"}, 422)


async def _read_body(request: Request) -> bytearray:
    """Not FastAPI's `max_body_size`, whose refusal is neither JSON nor names the limit."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise Refusal(413, f"a body holds at most {MAX_BODY_BYTES:,} bytes")
    except ClientDisconnect:
        raise Refusal(400, "the body was cut short") from None
    return body


class _BodyRoute(APIRoute):
    """For endpoints that take only a `body`. FastAPI's general handler costs a good part of a model step."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            try:
                body = model.model_validate_json(await _read_body(request))
            except ValidationError as invalid:
                return await _invalid(request, invalid)
            return await self.endpoint(body)

        return handle


def create_app(dispatcher: Dispatcher, token: str | None = None) -> FastAPI:
    app = FastAPI(
        title="tfmcache",
        version=version("tfmcache"),
        lifespan=lambda _: dispatcher.running(),
        exception_handlers={Refusal: _refused, RequestValidationError: _invalid},
        # Guard checks the token; this only gives the OpenAPI page its Authorize button.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
        redoc_url=None,
    )
    app.add_middleware(Guard, token=token)
    metrics = Metrics()

    async def submit(operations: Sequence[Operation]) -> list[Result]:
        start = time.perf_counter()
        results = await dispatcher.submit(operations)
        metrics.observe(operations, results, time.perf_counter() - start)
        return results

    async def answer(operation: Operation) -> Response:
        return _respond((await submit([operation]))[0])

    app.router.route_class = _BodyRoute

    @app.post("/predict", response_model=messages.Prediction)
    async def predict(body: messages.Predict) -> Response:
        """Probabilities for a row, and the id to send its label with. A new name starts a stream."""
        return await answer(body)

    @app.post("/label", response_model=messages.Receipt)
    async def label(body: messages.Label) -> Response:
        """Learn a predicted row. Labels may come in any order, and a repeat is applied once."""
        return await answer(body)

    @app.post("/learn", response_model=messages.Receipt)
    async def learn(body: messages.Learn) -> Response:
        """Learn a row that comes with its label. A new name starts a stream."""
        return await answer(body)

    @app.post("/batch")
    async def batch(body: messages.Batch) -> Response:
        """Operations on any streams, in order. In a well-formed batch each succeeds or fails alone."""
        results = await submit(body.operations)
        return _json({"failed": sum(result["status"] != 200 for result in results), "results": results})

    app.router.route_class = APIRoute

    @app.get("/streams", response_model=messages.StreamPage)
    async def list_streams(after: str = "", limit: Annotated[int, Query(ge=1, le=1000)] = 1000) -> Response:
        """Streams by name, a page at a time."""
        pages = await dispatcher.ask_all("page", after, limit + 1)
        found = sorted((stream for page in pages for stream in page), key=lambda stream: stream["name"])
        last = found[limit - 1]["name"] if len(found) > limit else None
        return _json({"streams": found[:limit], "next": last})

    @app.get("/streams/{name:path}", response_model=messages.StreamInfo)
    async def inspect_stream(name: messages.Name) -> Response:
        return await answer(messages.Inspect(name))

    @app.delete("/streams/{name:path}")
    async def delete_stream(name: messages.Name) -> Response:
        """Forget a stream and its waiting rows."""
        return await answer(messages.Delete(name))

    @app.get("/health")
    async def health() -> Response:
        """200 when every shard answers."""
        await dispatcher.ask_all("usage")
        return _json({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.render(await dispatcher.ask_all("usage")), media_type=CONTENT_TYPE_LATEST)

    return app
