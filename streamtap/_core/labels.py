"""Labels that follow the context, so that concurrent rollouts never mix."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from types import FrameType, MappingProxyType
from typing import Any, ParamSpec, TypeVar, cast

from .errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

ASIDE = "streamtap.aside"
"""The label that `aside` sets. As a label, it reaches begin marks, pools and child processes."""

# The modules that fork a worker once, and then give it the tasks of any rollout.
_POOLS = (
    "concurrent.futures.process",
    "multiprocessing.pool",
    "billiard.pool",
    "multiprocess.pool",
)

_ambient: ContextVar[Mapping[str, str]] = ContextVar(
    "streamtap.labels", default=MappingProxyType({})
)


@contextmanager
def labels(**values: str) -> Iterator[None]:
    """Label each capture that begins inside this block, in this task or one started from it.

    Blocks nest, and the inner one wins. Labels passed to a capture itself win over both.
    """
    with only_labels(current_labels(values)):
        yield


def aside() -> AbstractContextManager[None]:
    """Record the calls made inside this block, and never train on them.

    It is for a judge, a guard or a summariser that runs within an episode. They are left out as
    `aside`, and are never taken for the origin of a reply that a proxy serves.
    """
    return labels(**{ASIDE: "true"})


def is_aside(labels: Mapping[str, str]) -> bool:
    return ASIDE in labels


def bind(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with the labels that are in force now, to hand to a thread or process pool.

    A pool's worker has no labels of its own. The result can be pickled if `function` can.
    """
    from inspect import iscoroutinefunction  # here, as it is slow to import

    if not callable(function):
        raise UsageError(f"bind takes a function, not {type(function).__name__}")
    call: Callable[..., Any] = _await_with if iscoroutinefunction(function) else _call_with
    return cast("Callable[P, T]", partial(call, current_labels(), function))


def _call_with(labels: Mapping[str, str], function: Callable[..., T], /, *a: Any, **k: Any) -> T:
    with only_labels(labels):
        return function(*a, **k)


async def _await_with(
    labels: Mapping[str, str], function: Callable[..., Awaitable[T]], /, *a: Any, **k: Any
) -> T:
    with only_labels(labels):
        return await function(*a, **k)


@contextmanager
def only_labels(values: Mapping[str, str]) -> Iterator[None]:
    """Put `values` in force in place of the context's labels."""
    token = _ambient.set(values)
    try:
        yield
    finally:
        _ambient.reset(token)


def current_labels(explicit: Mapping[str, str] | None = None) -> dict[str, str]:
    """The context's labels, overridden by `explicit`."""
    if explicit is not None and not isinstance(explicit, Mapping):
        raise UsageError(f"labels must be a dict of strings, not {type(explicit).__name__}")
    for name, value in (explicit or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise UsageError(f"labels must be strings, but got {name!r}={value!r}; use str()")
    return {**_ambient.get(), **(explicit or {})}


def _forget_labels_in_a_pools_worker() -> None:
    """A worker is forked inside the first task's block, and would file all later ones under it.

    A plain child process does one task's work, and keeps the labels. Only the caller of `start`
    tells the two apart.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "start":  # `Process.start`
        frame = frame.f_back
    starter = frame and frame.f_back
    if starter and starter.f_globals.get("__name__") in _POOLS:
        _ambient.set({})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_labels_in_a_pools_worker)
