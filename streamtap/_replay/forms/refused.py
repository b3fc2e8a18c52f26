"""Forms that look enough like a stream to be misread, and so are refused by name."""

import re

from ..._wire.other_apis import may_hold_a_reply
from ..notices import refusal
from .base import Form, Unwrapped

_CSV_CELL = re.compile(rb'\{""\w+"":')
_CURL_TRACE = re.compile(rb"(?:[\d:.]+ )?<= Recv (?:header|data), \d+ bytes")
# YAML doubles a quote in such a value, and folds a long one: `It''s` would be read as it stands.
_YAML_VALUE = re.compile(
    rb"""\s*+ (?:-\ )? [\w-]++:\ ' (?: (?P<stream>data:|event:) | \[?\{ )
         (?: [^'\\]++ | \\. | (?P<doubled>'') )*+ (?P<closed>')?""",
    re.VERBOSE,
)
_YAML_FOLDED = re.compile(rb'\s*+(?:- )?[\w-]++: "(?:data: |event: )(?:[^"\\]++|\\.)*+\\?$')


class Misleading(Form):
    def unwrap(self, line: bytes) -> Unwrapped:
        if _CSV_CELL.search(line) and may_hold_a_reply(line):
            raise refusal("CSV", "save the column that holds the stream as plain lines")
        if _CURL_TRACE.match(line):
            raise refusal("a trace by curl, which hides some bytes", "use `curl -i` or `curl -v`")
        if _is_misleading_yaml(line):
            raise refusal("YAML, but no VCR cassette", "convert it to JSON")
        return [line]


def _is_misleading_yaml(line: bytes) -> bool:
    if _YAML_FOLDED.match(line):
        return True
    if (value := _YAML_VALUE.match(line)) is None:
        return False
    if value["closed"] and not value["doubled"]:
        return False  # it means what it would as a literal
    return bool(value["stream"]) or may_hold_a_reply(line)
