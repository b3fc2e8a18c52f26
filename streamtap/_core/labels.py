"""Labels that follow the context, so that concurrent rollouts never mix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from .errors import UsageError

_ambient: ContextVar[Mapping[str, str]] = ContextVar(
    "streamtap.labels", default=MappingProxyType({})
)


@contextmanager
def labels(**values: str) -> Iterator[None]:
    """Label each capture that begins inside this block, in this task or one started from it.

    Blocks nest, and the inner one wins. Labels passed to a capture itself win over both.
    """
    token = _ambient.set(current_labels(values))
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
