"""Types for the ordinary event, which holds a choice's next tokens and nothing else.

All but a few events of a stream are such. A dialect gathers them into a run, and reads the run as
one large event, which costs little more than decoding them.

What is ordinary is said by a type, and not by a list of fields to test. The type is made from the
one that reads an event in full, by allowing only `null` in every field that is not named. So a
field that a dialect learns to read can never be missed because it came beside a token.
"""

from collections.abc import Collection
from typing import Any

from msgspec import Struct, defstruct


def narrowed(
    full: type[Struct],
    *also: type[Struct],
    keep: Collection[str] = (),
    **retyped: Any,
) -> Any:
    """A subclass of `full` that refuses a value in any field but those that are named.

    Args:
        also: Other types that the same object is decoded as, whose fields count too.
        keep: Fields of `full` that stay as they are.
        retyped: Fields with a narrower type. One that does not allow `None` is required.
    """
    names = dict.fromkeys(name for shape in (full, *also) for name in shape.__struct_fields__)
    refused = [(name, None, None) for name in names if name not in (*keep, *retyped)]
    allowed = [
        (name, kind, None) if type(None) in getattr(kind, "__args__", ()) else (name, kind)
        for name, kind in retyped.items()
    ]
    return defstruct(
        f"Ordinary{full.__name__.lstrip('_')}",
        [*allowed, *refused],
        bases=(full,),
        module=full.__module__,
        kw_only=True,
        gc=False,
    )
