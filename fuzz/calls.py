"""A whole call: the truth, the engine that wrote it out, and the bytes that came of it."""

from dataclasses import dataclass

import pytest
from hypothesis import strategies as st

from tests.corpus import capture

from .encoders import WIRES
from .encoders.wire import Wire
from .framing import Framing, framings
from .truth import Generation, generations


@dataclass(frozen=True)
class Call:
    wire: Wire
    generation: Generation
    framing: Framing
    knows_request: bool

    @property
    def frames(self):
        """The bytes of each event."""
        frame = self.framing.ndjson if self.wire.ndjson else self.framing.sse
        return frame(self.wire.stream(self.generation))

    @property
    def body(self):
        return b"".join(self.frames)

    @property
    def whole_body(self):
        return self.framing.whole(self.wire.whole(self.generation))

    @property
    def request(self):
        if not self.knows_request:
            return None
        prompts = self.generation.prompts
        samples = len(self.generation.samples) // len(prompts)
        return {"n": samples, "prompt": prompts if prompts[1:] else prompts[0], **self.wire.request}

    def record(self, chunks=None):
        return capture(*(self.frames if chunks is None else chunks), request=self.request)


def calls(*wires, framings=framings):
    """Calls on one of these wires, or on any."""
    return st.sampled_from(wires or list(WIRES.values())).flatmap(
        lambda w: st.builds(Call, st.just(w), generations(**w.shape), framings, st.booleans())
    )


def each_wire(condition=lambda wire: True):
    """Run a test once for each wire, so that even the quick profile leaves none out."""
    return pytest.mark.parametrize("wire", list(filter(condition, WIRES.values())), ids=repr)
