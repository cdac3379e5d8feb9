"""Who may call: holders of the token, or without one, programs on this machine."""

import hmac
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")  # they say nothing of any stream


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(authority: bytes) -> bool:
    try:
        return is_loopback(urlsplit("//" + authority.decode("latin-1")).hostname or "")
    except ValueError:
        return False


class Guard:
    """Runs before a body is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token
        self.last_host: bytes | None = None  # parsed and allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refuse(scope) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refuse(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        if self.token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            holds_token = scheme.lower() == b"bearer" and hmac.compare_digest(given, self.token.encode())
            if holds_token or scope["path"] in PUBLIC_PATHS:
                return None
            detail = "send the header 'Authorization: Bearer <token>'"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        # Any web page can make a browser call loopback, from its own origin or by rebinding its name.
        host = headers.get(b"host", b"")
        own_origin = b"http://" + host
        if (host == self.last_host or _names_loopback(host)) and headers.get(
            b"origin", own_origin
        ) == own_origin:
            self.last_host = host
            return None
        return JSONResponse({"detail": "other host names and web origins need TFMCACHE_TOKEN to be set"}, 403)
