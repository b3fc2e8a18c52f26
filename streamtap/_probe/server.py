"""HTTP for `probe` and `verify`.

It talks to one server, follows no redirect, and never shows the key.
"""

import ipaddress
import re
import time
import urllib.request
from collections.abc import Callable
from http.client import BadStatusLine, HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.error import URLError
from urllib.parse import urlsplit

from .._core.errors import Error, UsageError
from .._engines import Fetch, SideReply, SideRequest
from .._engines.knowledge import Knowledge
from .._engines.needs import Steps
from .._engines.trials import ListedModel
from .._engines.written_ids import encode_request

T = TypeVar("T")

KEY_VARIABLE = "STREAMTAP_API_KEY"
MAX_BODY = 8 * 2**20

_API_PATH = re.compile(r"(/v1(/(chat/completions|completions|responses|messages|models))?)?/*$")
_VISIBLE_ASCII = re.compile(r"[!-~]*")


class ProbeError(Error):
    """The server gave no answer that can be used."""


class Server:
    def __init__(
        self, url: str, *, api_key: str = "", timeout: float, max_body: int = MAX_BODY
    ) -> None:
        self.url = base_url(url)
        self._key = api_key.strip()
        self._timeout = timeout
        self._max_body = max_body
        if not _VISIBLE_ASCII.fullmatch(self._key):
            raise UsageError(f"{KEY_VARIABLE} holds a space or a character that no key has")
        # With only these handlers, every status is returned and nothing is followed.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler(proxies_for(self.url)))
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def ask(self, path: str, body: dict[str, Any] | bytes | None = None) -> SideReply:
        """POST `body`, or GET if there is none."""
        request = urllib.request.Request(self.url + path, headers={"User-Agent": "streamtap"})
        if body is not None:
            request.data = body if isinstance(body, bytes) else encode_request(body)
            request.add_header("Content-Type", "application/json")
        if self._key:
            request.add_header("Authorization", f"Bearer {self._key}")
        deadline = time.monotonic() + self._timeout
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                status, reply = response.status, _read(response, deadline, self._max_body)
        except (OSError, HTTPException, ValueError) as error:
            raise ProbeError(f"no answer from {self.url}{path}: {self._cause(error)}") from error
        if self._key and status >= 300:  # before a long error page is cut, perhaps inside the key
            reply = reply.replace(self._key.encode(), b"[key]")
        return SideReply(status, reply)

    def models(self) -> dict[str, ListedModel]:
        """Those that it lists. This is the first request, so a wrong URL or key shows here."""
        return self.run(Knowledge().models(), fetch=self._fetch_or_explain)

    def run(
        self, steps: Steps[T], fetch: Callable[[SideRequest], SideReply | None] | None = None
    ) -> T:
        """Carry out what steering asks of a host. With no rollout, that is only side requests."""
        try:
            need = next(steps)
            while True:
                assert isinstance(need, Fetch)
                need = steps.send(list(map(fetch or self._fetch, need.requests)))
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _fetch(self, request: SideRequest) -> SideReply | None:
        try:
            return self.ask(request.path, request.body)
        except ProbeError:
            return None

    def _fetch_or_explain(self, request: SideRequest) -> SideReply:
        reply = self.ask(request.path, request.body)
        if remedy := self.explain(reply.status):
            raise ProbeError(f"{self.url} answered HTTP {reply.status}: {remedy}")
        return reply

    def explain(self, status: int) -> str | None:
        """What to do about a status that says nothing of the engine."""
        if 300 <= status < 400:
            return "it redirects, and streamtap does not follow; give the URL that it leads to"
        if status == 401:
            return f"it refused the key in {KEY_VARIABLE}" if self._key else f"set {KEY_VARIABLE}"
        return None

    def quote(self, text: str) -> str:
        """The server's words, fit to print: one short line, without the key that some repeat."""
        if self._key:
            text = text.replace(self._key, "[key]")
        line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return line if len(line) <= 200 else line[:200] + "..."

    def _cause(self, error: Exception) -> str:
        cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, TimeoutError):
            return f"it took over {self._timeout:g} s; --timeout allows more"
        if isinstance(cause, BadStatusLine) and not isinstance(cause, OSError):
            return "it does not speak HTTP"
        return self.quote(getattr(cause, "strerror", None) or str(cause))


def base_url(url: str) -> str:
    """The URL without `/v1` and what follows. Errors do not repeat it, as it may hold a secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not _VISIBLE_ASCII.fullmatch(url):
        raise UsageError("the URL must look like http://HOST:PORT or https://HOST")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(f"the URL must have no user name or query; put a key in {KEY_VARIABLE}")
    return f"{parts.scheme}://{parts.netloc}{_API_PATH.sub('', parts.path, count=1)}"


def proxies_for(url: str) -> dict[str, str]:
    """The environment's proxies, as other tools use them, but never for this machine."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
        local = address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their URL
    except ValueError:
        local = host == "localhost" or host.endswith(".localhost")
    return {} if local else urllib.request.getproxies()


def _read(response: HTTPResponse, deadline: float, max_body: int) -> bytes:
    """The socket's timeout would not stop a server that sends keep-alives for ever."""
    body = bytearray()
    while chunk := response.read1(2**16):
        body += chunk
        if len(body) > max_body:
            raise OSError(f"it sent over {max_body >> 20} MiB in one reply")
        if time.monotonic() > deadline:
            raise TimeoutError
    return bytes(body)
