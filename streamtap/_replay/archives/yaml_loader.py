"""PyYAML's safe loader, fitted to cassettes. Imported only for one, as PyYAML is an extra."""

from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor

from ..._core.json import Unreadable
from ..._core.limits import MAX_NESTING

# An alias costs three bytes and stands for a value of any size, which may hold aliases itself. So
# all that a file's aliases stand for may come to this much, and this many times what was read.
_FREE_ALIAS_BYTES = 16 << 20
_ALIAS_FACTOR = 32
_NODE_BYTES = 8  # so that a value with no text is not free

_TAG = "tag:yaml.org,2002:"
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Cassette:
    """Loads the items of one file, each alone, though an alias may name an earlier item's value."""

    nodes: dict[str, Any] = field(default_factory=dict)
    """By anchor."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of each of those nodes, when written out in full."""
    allowance: int = _FREE_ALIAS_BYTES

    def load_item(self, text: bytes) -> Any:
        """The value in a list of one item. Raises `Unreadable`."""
        self.allowance += _ALIAS_FACTOR * len(text)
        try:
            return _Loader(text, self).get_data()[-1]
        except (yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
            reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise Unreadable(f"it is not valid YAML ({reason})") from error


class _Loader(_SafeLoader, Composer):  # type: ignore[misc]
    """Bounds aliases and nesting, which the library does not."""

    # The parser in C has a composer of its own, which would pass `compose_node` by.
    get_node = Composer.get_node

    def __init__(self, text: bytes, cassette: Cassette) -> None:
        _SafeLoader.__init__(self, text)
        self.anchors = cassette.nodes
        self._cassette = cassette
        self._depth = 0
        self._size = 0
        self.get_event()  # the start of the stream

    def get_data(self) -> Any:
        return self.construct_document(self.get_node())

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self._pay_for_alias(event.anchor)
            return super().compose_node(parent, index)
        if self._depth > MAX_NESTING:
            raise ValueError("it nests too deep")
        # Cassettes that were joined with `cat` each have an `id001`. The latest one counts.
        self.anchors.pop(event.anchor, None)
        self._cassette.sizes.pop(event.anchor, None)
        size_before = self._size
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._size += _NODE_BYTES + len(getattr(event, "value", ""))
        if event.anchor is not None:
            self._cassette.sizes[event.anchor] = self._size - size_before
        return node

    def _pay_for_alias(self, anchor: Any) -> None:
        size = self._cassette.sizes.get(anchor)
        if size is None:  # or the alias is inside its own value, which would have no end
            raise ValueError(f"the alias {anchor!r:.40} has no anchor")
        if size > self._cassette.allowance:
            raise Unreadable(
                f"its YAML aliases expand to over {_ALIAS_FACTOR} times the size of the file"
            )
        self._cassette.allowance -= size
        self._size += size

    def construct_untagged(self, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value

    # Only JSON's values are built, and bytes. Any other tag, as Ruby and old vcrpy write, is
    # ignored, and a time stays the text that the server sent.
    yaml_constructors = {
        _TAG + "null": SafeConstructor.construct_yaml_null,
        _TAG + "bool": SafeConstructor.construct_yaml_bool,
        _TAG + "int": SafeConstructor.construct_yaml_int,
        _TAG + "float": SafeConstructor.construct_yaml_float,
        _TAG + "binary": SafeConstructor.construct_yaml_binary,
        "!binary": SafeConstructor.construct_yaml_binary,
        None: construct_untagged,
    }
