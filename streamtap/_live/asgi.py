"""ASGI's types, and the little that is done with its messages everywhere."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, MutableMapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from .._wire.redaction import credentials_in

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]


def header(headers: Headers, name: bytes) -> str:
    return ",".join(value.decode("latin-1") for key, value in headers if key.lower() == name)


def credentials_of(scope: Scope) -> list[str]:
    return credentials_in(scope.get("headers", ()), scope.get("query_string", b""))


def without(headers: Headers, names: tuple[str, ...]) -> list[tuple[bytes, bytes]]:
    return [(key, value) for key, value in headers if key.decode("latin-1").lower() not in names]


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises the exception itself: the group is no business of the server's."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None
