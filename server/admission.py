"""Admission: the checks of rate, token and body size that every request passes before a route sees it."""

import base64
import binascii
import hmac
import time
from enum import IntEnum

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .error_responses import refuse
from .errors import RefusalError
from .settings import MAX_BODY_BYTES, MAX_TABLE_BYTES, Settings

_MAX_CLIENTS = 50_000
_REFUSALS_PER_SECOND = 50
_BURST_SECONDS = 2
_FORM = "/estimate"
"""The one page that a browser posts to. It changes nothing."""
_BASIC = 'Basic realm="any name, and a token as the password"'


class Role(IntEnum):
    """What a request's token allows. Each role includes those below it."""

    ANYONE = 0
    HOST = 1
    PUBLISHER = 2


def _only_reads(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") or path in ("/v1/lookup", "/v1/estimate", _FORM)


def needed_role(settings: Settings, method: str, path: str) -> Role:
    """Return the least role that may make a request."""
    if path == "/healthz":
        return Role.ANYONE
    if _only_reads(method, path):
        return Role.HOST if settings.private_reads else Role.ANYONE
    if path == "/v1/misses":
        return Role.HOST if settings.token or settings.host_token else Role.ANYONE
    return Role.PUBLISHER if path.startswith(("/v1/tables/", "/v1/switch")) else Role.ANYONE


class Admission:
    """Middleware that refuses requests which are too frequent, unauthorised or too large, in that order."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        tokens = ((settings.token, Role.PUBLISHER), (settings.host_token, Role.HOST))
        self._tokens = [(token.get_secret_value().encode(), role) for token, role in tokens if token]
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                headers = dict(scope["headers"])
                self._admit(scope, headers)
                if scope["method"] not in ("GET", "HEAD"):
                    receive = await _checked_body(scope, headers, receive)
            except RefusalError as refusal:
                return await (await refuse(Request(scope), refusal))(scope, receive, send)
        return await self._app(scope, receive, send)

    def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        authorization = headers.get(b"authorization", b"")
        method, path, client = scope["method"], scope["path"], (scope.get("client") or ("",))[0]
        reading, from_browser = _only_reads(method, path), method == "GET" or path == _FORM
        rate = self._settings.reads_per_second if reading else self._settings.writes_per_second
        self._spend(client, "reads" if reading else "writes", rate)
        role = scope["role"] = self._role(authorization, from_browser) if authorization else Role.ANYONE
        needed = needed_role(self._settings, method, path)
        if role < needed or (path == "/v1/access" and authorization and not role):  # either tells a wrong token
            self._spend(client, "refused requests", _REFUSALS_PER_SECOND)
        if role >= needed:
            return
        if needed is Role.PUBLISHER and not self._settings.token:
            raise RefusalError(403, "nobody can publish, since the server was started without TUNER_TOKEN")
        if role is Role.HOST:
            raise RefusalError(403, "the hosts' token can only read and report; publishing needs TUNER_TOKEN")
        if from_browser and (b"text/html" in headers.get(b"accept", b"") or not path.startswith("/v1/")):
            raise RefusalError(401, "sign in with any name, and a token as the password", {"WWW-Authenticate": _BASIC})
        raise RefusalError(401, "this needs a valid token, as a bearer token", {"WWW-Authenticate": "Bearer"})

    def _role(self, authorization: bytes, from_browser: bool) -> Role:
        """Return the role of an Authorization header. A password can only read, since browsers resend it unasked."""
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() == b"basic" and from_browser:
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except binascii.Error:
                return Role.ANYONE
        elif scheme.lower() != b"bearer":
            return Role.ANYONE
        return next((role for token, role in self._tokens if hmac.compare_digest(token, given.strip())), Role.ANYONE)

    def _spend(self, client: str, what: str, rate: int) -> None:
        """Take one token from a client's rate-limit bucket, or refuse the request if the bucket is empty."""
        now = time.monotonic()
        left, then = self._buckets.get((client, what), (_BURST_SECONDS * rate, now))
        left = min(_BURST_SECONDS * rate, left + (now - then) * rate)
        if left < 1:
            raise RefusalError(429, f"more than the limit of {rate} {what} a second", {"Retry-After": "1"})
        if len(self._buckets) >= _MAX_CLIENTS:
            self._buckets.clear()
        self._buckets[client, what] = left - 1, now


async def _checked_body(scope: Scope, headers: dict[bytes, bytes], receive: Receive) -> Receive:
    """Read the body within its size limit. An uploaded table is left in the scope, so that it is never copied."""
    is_table = scope["method"] == "PUT" and scope["path"].startswith("/v1/tables/")
    most = MAX_TABLE_BYTES if is_table else MAX_BODY_BYTES
    declared, body, more = headers.get(b"content-length", b"0"), bytearray(), True
    too_large = len(declared) > 18 or (declared.isdigit() and int(declared) > most)
    while more and not too_large:
        message = await receive()
        body += message.get("body", b"")
        more, too_large = message.get("more_body", False), len(body) > most
    if too_large:
        raise RefusalError(413, f"the body is larger than the limit of {most >> 20} MB")
    if is_table:
        scope["table"] = body
        return receive
    waiting: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
