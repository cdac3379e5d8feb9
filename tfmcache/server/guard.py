"""Who may call: holders of the token, or without one, programs on this machine."""

import hmac
import os
import secrets
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from starlette.types import Scope

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.server.messages import Refusal

PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")  # without the token, they name no stream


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


def clean_token(text: str, source: str) -> str:
    """Without the line break that files and secret stores add, since no header could hold it."""
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{source} must be one line of printable ASCII")
    return token


def folder_token(path: Path) -> str:
    """The token in a private file, made at the first start."""
    if not path.exists() or not path.read_bytes().strip():
        path.unlink(missing_ok=True)
        write_atomically(path, secrets.token_urlsafe().encode(), private=True)
    if os.name == "posix" and path.stat().st_uid != os.geteuid():
        raise InputError(f"{path} belongs to another user: remove it, or set TFMCACHE_TOKEN")
    path.chmod(0o600)
    return clean_token(path.read_text("latin-1"), str(path))


class Guard:
    """Asked before a body is read."""

    def __init__(self, token: str | None) -> None:
        self.token = token.encode() if token else None
        self.last_host: bytes | None = None  # parsed and allowed

    def admits(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        if self.token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self.token)
        # Any web page can make a browser call loopback, from its own origin or by rebinding its name.
        host = headers.get(b"host", b"")
        if host != self.last_host and not _names_loopback(host):
            return False
        self.last_host, own_origin = host, b"http://" + host
        return headers.get(b"origin", own_origin) == own_origin

    def check(self, scope: Scope) -> None:
        if self.admits(scope) or (self.token and scope["path"] in PUBLIC_PATHS):
            return
        if self.token:
            raise Refusal(
                401, "send 'Authorization: Bearer TOKEN', with TFMCACHE_TOKEN or the data folder's token"
            )
        raise Refusal(403, "other host names and web origins are refused under --no-token")
