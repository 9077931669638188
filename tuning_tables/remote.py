"""The client of a table server. Every answer is checked as strictly as a file would be."""

import getpass
import json
import os
import re
import socket
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import parse_qs, urlsplit, urlunsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from pydantic import AfterValidator, BaseModel, FailFast, Field, TypeAdapter, ValidationError

from . import codec
from .catalog import ships
from .devices import device_slug
from .errors import GemmDispatchError, InputError, printable
from .layering import Served
from .misses import Miss
from .table import Table, check_name

CHANNELS = ("stable", "canary")
WITHDRAWN = "Withdrawn"
"""The message of a revision that takes a table out of service."""
_PAGE = 1000
_MAX_TABLES = 10_000
_MAX_HISTORY = 100_000
_MAX_ANSWER_BYTES = 8 << 20
_MERGE_ATTEMPTS = 20

_Shape = TypeVar("_Shape")


class ServerError(GemmDispatchError, RuntimeError):
    """The server cannot be reached, refused a request, or gave an answer that makes no sense."""

    def __init__(self, message: str, status: int = 0, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        headers = headers or {}
        self.status, self.retry_after = status, _retry_seconds(headers.get("Retry-After", ""))
        dropped = re.fullmatch(r"[0-9]{1,30}", headers.get("X-Calls-Dropped", ""))
        self.dropped = int(dropped[0]) if dropped else None
        """For a report that was counted only in part, how many calls were dropped."""


class Revision(BaseModel):
    """One stored version of one table."""

    device: Annotated[str, AfterValidator(device_slug)]
    name: Annotated[str, AfterValidator(check_name)]
    revision: Annotated[int, Field(ge=1)]
    digest: Annotated[str, Field(pattern="^[0-9a-f]{16,64}$")]
    shipped: bool = False
    base: Annotated[int, Field(ge=0)] | None = None
    """The shipped revision that it was made from, or 0 for none. A server of release 0.2.0 does not say."""
    channels: list[str] = []
    upgrade: bool = False
    """Whether the server made it, to offer a new release's shipped rows."""


class Switch(BaseModel):
    """Whether a server's hosts start with gemm-dispatch on, and who last said so."""

    on: Annotated[bool, Field(strict=True)]
    message: str = ""
    publisher: str = ""

    @property
    def credit(self) -> str:
        """Who set it and why, to end a sentence with."""
        return printable(f" by {self.publisher}" * bool(self.publisher) + f": {self.message}" * bool(self.message))


class _Effects(BaseModel):
    counts: dict[str, int]
    changes: list[dict[str, Any]]


class _Difference(_Effects):
    engines: dict[str, _Effects] = {}
    header: list[str]


Listing = Annotated[list[Revision], FailFast()]
_Misses = Annotated[list[Miss], FailFast()]


class Address(NamedTuple):
    """A server's URL, which may end in `?channel=canary`, and in any number of `&pin=DEVICE/NAME@REVISION`."""

    base: str
    channel: str
    pins: Mapping[tuple[str, str], int]

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            if "@" in parts.netloc:
                raise InputError("a server's URL takes no password; set TUNER_TOKEN or DISPATCH_TOKEN")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("it must start with http:// or https:// and name a host")
            query, pins = parse_qs(parts.query), {}
            for pin in query.pop("pin", []):
                (device, name), revision = pin.rpartition("@")[0].split("/"), int(pin.rpartition("@")[2])
                pins[device_slug(device), check_name(name)] = revision
            if (channel := query.pop("channel", ["stable"])[-1]) not in CHANNELS or query:
                raise ValueError(f"it may set only channel ({' or '.join(CHANNELS)}) and pin")
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{url[:200]!r} is not a server's URL: {error}") from None
        return cls(urlunsplit((parts.scheme, parts.netloc, parts.path.rstrip("/"), "", "")), channel, pins)


def check_token(token: str) -> str:
    """Return a token as it is sent, or raise if it cannot go in a header."""
    if not (token.isascii() and token.strip().isprintable()):
        raise InputError("the token must be printable ASCII")
    return token.strip()


class _Answer(NamedTuple):
    status: int
    etag: str | None
    body: bytes


class Client:
    """A connection to one table server, for the channel and pins in its URL."""

    def __init__(self, url: str, token: str | None = None, seconds: float = 60) -> None:
        """Make a client whose requests end after about `seconds`, however slowly an answer arrives."""
        self.address, self._token, self._seconds = Address.parse(url), token, seconds
        self._pages: dict[int, _Answer] = {}
        self._bases: dict[tuple[str, int], int] = {}

    @cached_property
    def _http(self) -> httpx.Client:
        """The HTTP client, made on first use so that a bad token, proxy or certificate fails as a request does."""
        headers = {"Authorization": f"Bearer {check_token(self._token)}"} if self._token else {}
        proxy = _proxy_for(self.address.base)
        try:
            transport = httpx.HTTPTransport(proxy=proxy, trust_env=self.address.base.startswith("https:"))
        except (ValueError, ImportError, httpx.InvalidURL):
            raise InputError("the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY cannot be used") from None
        except OSError as error:
            raise InputError(f"the certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: {error}") from None
        return httpx.Client(headers=headers, transport=transport)

    def close(self) -> None:
        if "_http" in vars(self):
            self._http.close()

    def hurry(self, seconds: float) -> None:
        """Shorten the time that later requests may take."""
        self._seconds = seconds

    def revisions(self) -> list[Revision]:
        """Return the revisions that the address's channel and pins select. An unchanged list is not sent again."""
        found: list[Revision] = []
        for offset in range(0, _MAX_TABLES, _PAGE):
            known = self._pages.get(offset)
            query = {"channel": self.address.channel, "limit": _PAGE, "offset": offset}
            answer = self._ask(
                "GET", "/v1/tables", query, {"If-None-Match": known.etag} if known and known.etag else {}
            )
            answer = known if known and answer.status == 304 else answer
            page = _parsed(Listing, answer)
            self._pages[offset] = answer
            found += page
            if len(page) < _PAGE:
                break
        found = [each for each in found if (each.device, each.name) not in self.address.pins]
        pinned = (f"{_path(*table)}/revisions/{number}" for table, number in self.address.pins.items())
        found += [_parsed(Revision, self._ask("GET", path)) for path in pinned]
        return [each if each.base is not None else each.model_copy(update={"base": self._base(each)}) for each in found]

    def table(self, revision: Revision) -> Table:
        return self._table(revision.device, revision.name, {"revision": revision.revision})[0]

    def served(self, revision: Revision) -> Served:
        """Return a revision's table, with the shipped table that it was made from."""
        table = self.table(revision)
        if revision.shipped or not revision.base:
            return Served(table, table if revision.shipped else None)
        return Served(table, self._table(revision.device, revision.name, {"revision": revision.base})[0])

    def tables(self) -> list[Served]:
        return [self.served(revision) for revision in self.revisions()]

    def publish(self, table: Table, *, merge: bool = True, message: str = "", force: bool = False) -> Revision:
        """Publish a table to the address's channel. A merge keeps the rows that others publish, even meanwhile."""
        query = {"channel": self.address.channel}
        credit = {"message": message, "publisher": _publisher(), "force": force}
        for _ in range(_MERGE_ATTEMPTS):
            try:
                theirs, etag = self._table(table.device, table.name, query)
            except ServerError as error:
                if error.status != 404:
                    raise
                theirs, etag = None, None
            body = codec.dumps(theirs.merged_with(table) if theirs and merge else table).encode()
            headers = {"Content-Type": "application/json"} | ({"If-Match": etag} if etag else {"If-None-Match": "*"})
            try:
                return _parsed(
                    Revision, self._ask("PUT", _path(table.device, table.name), query | credit, headers, body)
                )
            except ServerError as error:
                if error.status != 412:
                    raise
        raise ServerError(f"{table.name} kept changing on the server; try again")

    def withdraw(self, device: str, name: str) -> Revision:
        """Publish a revision with no rows to the address's channel. A rollback brings the rows back."""
        table, _ = self._table(device, name, {"channel": self.address.channel})
        return self.publish(Table(table.name, table.device, table.limits), merge=False, message=WITHDRAWN)

    def check_can_publish(self) -> None:
        if _parsed(dict[str, Any], self._ask("GET", "/v1/access")).get("publish") is not True:
            raise InputError(f"{self.address.base} does not let this client publish; set TUNER_TOKEN on both sides")

    def move(self, verb: str, device: str, name: str, body: Mapping[str, Any]) -> Revision:
        """Point a channel at another revision. `verb` is "promote" or "rollback"."""
        return _parsed(Revision, self._post(f"{_path(device, name)}/{verb}", body))

    def diff(self, device: str, name: str) -> dict[str, Any]:
        """Return what promoting a table's canary would change. Each list holds the worst 1,000."""
        return _parsed(_Difference, self._ask("GET", f"{_path(device, name)}/diff")).model_dump()

    def switch(self) -> Switch:
        """Return the fleet's switch. A server of release 0.2.0 has none, which counts as on."""
        try:
            return _parsed(Switch, self._ask("GET", "/v1/switch"))
        except ServerError as error:
            if error.status != 404:
                raise
            return Switch(on=True)

    def set_switch(self, on: bool, message: str = "") -> Switch:
        body = json.dumps({"on": on, "message": message, "publisher": _publisher()}).encode()
        try:
            return _parsed(Switch, self._ask("PUT", "/v1/switch", {}, {"Content-Type": "application/json"}, body))
        except ServerError as error:
            if error.status != 404:
                raise
            raise InputError(
                f"{self.address.base} has no switch; upgrade it, or unset DISPATCH_ENABLE on hosts"
            ) from None

    def misses(self, device: str | None = None, limit: int = _PAGE) -> list[Miss]:
        """Return the costliest misses that no table cures yet: those of eager calls, then those in graph capture."""
        found: list[Miss] = []
        for captured in (False, True):
            query: dict[str, object] = {"captured": captured, **({"device": device_slug(device)} if device else {})}
            for offset in range(0, limit, _PAGE):
                part = {"limit": min(_PAGE, limit - offset), "offset": offset}
                found += (page := _parsed(_Misses, self._ask("GET", "/v1/misses", query | part)))
                if len(page) < _PAGE:
                    break
        return found

    def report(self, report: Mapping[str, Any]) -> None:
        if "accepted" not in _parsed(dict[str, Any], self._post("/v1/misses", report)):
            raise ServerError("the server's answer makes no sense: it does not acknowledge the report")

    def _base(self, revision: Revision) -> int:
        """Find a revision's base on a server of release 0.2.0, where it is the last shipped revision up to it."""
        if revision.shipped or not ships(revision.device, revision.name):
            return revision.revision * revision.shipped
        if (known := (revision.digest, revision.revision)) not in self._bases:
            path, shipped = f"{_path(revision.device, revision.name)}/revisions", [0]
            for offset in range(0, _MAX_HISTORY, _PAGE):
                page = _parsed(Listing, self._ask("GET", path, {"limit": _PAGE, "offset": offset}))
                shipped += [each.revision for each in page if each.shipped and each.revision < revision.revision]
                if len(page) < _PAGE:
                    break
            self._bases[known] = max(shipped)
        return self._bases[known]

    def _table(self, device: str, name: str, query: Mapping[str, Any]) -> tuple[Table, str]:
        """Fetch a table and return it with its ETag, which is computed here since a proxy may rewrite the header."""
        answer = self._ask("GET", _path(device, name), query, most=codec.MAX_BYTES)
        table = codec.loads(answer.body, f"{self.address.base}{_path(device, name)}")
        if (table.device, table.name) != (device_slug(device), name):
            raise ServerError(f"the server gave {table.device}/{table.name} for {device}/{name}")
        return table, f'"{codec.digest_of(answer.body)}"'

    def _post(self, path: str, body: Mapping[str, Any]) -> _Answer:
        return self._ask("POST", path, {}, {"Content-Type": "application/json"}, json.dumps(body).encode())

    def _ask(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        content: bytes | None = None,
        most: int = _MAX_ANSWER_BYTES,
    ) -> _Answer:
        base, deadline, body = self.address.base, time.monotonic() + self._seconds, bytearray()
        try:
            with self._http.stream(
                method, base + path, params=query, headers=headers, content=content, timeout=self._seconds
            ) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > most or time.monotonic() > deadline:
                        raise ServerError(f"{base} answers too slowly or at too great a length")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ServerError(f"{base} cannot be reached: {error or type(error).__name__}") from None
        if response.status_code not in (200, 201, 304):
            message = f"{base} answered {response.status_code}: {_detail(bytes(body))}"
            raise ServerError(message, response.status_code, response.headers)
        return _Answer(response.status_code, response.headers.get("ETag"), bytes(body))


def _publisher() -> str:
    """Return this publisher's name. Publishers share one token, so each says who it is."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "nobody"
    return printable(os.environ.get("TUNER_PUBLISHER") or f"{user}@{socket.gethostname()}")[:100]


def _proxy_for(url: str) -> str | None:
    """Return the proxy for a URL, or None. urllib reads the variables, since httpx refuses IPv6 ranges in NO_PROXY."""
    parts, proxies = urlsplit(url), getproxies()
    host, proxy = parts.hostname or "", proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(parts.netloc) or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _path(device: str, name: str) -> str:
    return f"/v1/tables/{device_slug(device)}/{check_name(name)}"


def _parsed(shape: type[_Shape], answer: _Answer) -> _Shape:
    try:
        return TypeAdapter(shape).validate_json(answer.body)
    except ValidationError as error:
        raise ServerError(f"the server's answer makes no sense: {codec.explain(error)}") from None


def _detail(body: bytes) -> str:
    try:
        detail = str(json.loads(body)["detail"])
    except (ValueError, LookupError, TypeError, RecursionError):
        detail = body[:100].decode(errors="replace")
    return printable(detail[:1000])


def _retry_seconds(text: str) -> float:
    from email.utils import parsedate_to_datetime

    try:
        seconds = int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return max(0, min(seconds, 3600))
