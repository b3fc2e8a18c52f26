"""What is known of one server. `ask`, `probe`, `serve` and `verify` all learn it here.

Each fact is found out when a call first needs it, by one call while the others wait. It holds until
the server may have been started again, as it may then have other flags. No engine tells a client
that it was. But none starts in under `QUIET_SECONDS`, so one that has answered at shorter intervals
than that, and has broken no connection, is still the same.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from .._core.record import LogprobsMode, Record
from . import trials
from .flags import ENGINES
from .needs import Steps, Wait
from .trials import Build, ListedModel, NoAnswer

T = TypeVar("T")

QUIET_SECONDS = 20.0
_MOST_FACTS = 4096  # many are for one model, and an agent can name any number of those
_TURN_SECONDS = 0.02


class _Claim(NamedTuple):
    """One call is finding a fact out. If it is dropped unclosed, another takes over."""

    lapses: float


class Knowledge:
    """Thread-safe, as each change is one step on a dict."""

    def __init__(self, root: str = "") -> None:
        self.root = root
        """What comes before the API's own part in the server's paths."""
        self._heard_at = time.monotonic()
        self._facts: dict[Hashable, Any] = {}
        self._claims: dict[Hashable, _Claim] = {}
        # These two outlive a restart, so that a failure to list the models costs no call its ids.
        self._last_listing: dict[str, ListedModel] = {}
        self._signed_by: str | None = None

    def models(self) -> Steps[dict[str, ListedModel]]:
        """The models that it lists. Empty if it has no such list."""
        listing = yield from self._once("models", lambda: trials.list_models(self.root))
        self._last_listing = self._last_listing if listing is None else listing
        return self._last_listing

    def engine(self, model: object) -> Steps[str | None]:
        """By its list of models, or else by its replies: a router writes a list of its own."""
        return _listed_as((yield from self.models()), model).engine or self._signed_by

    def context_length(self, model: object) -> Steps[int | None]:
        return _listed_as((yield from self.models()), model).context_length

    def build(self, engine: str) -> Steps[Build]:
        """Its version, and what of its flags it tells."""
        found = yield from self._once(("build", engine), lambda: trials.build(self.root, engine))
        return found or Build()

    def defaults(self, engine: str, model: object) -> Steps[dict[str, Any]]:
        """The sampling settings that it fills in, as far as it tells them. Only vLLM does."""
        if engine != "vllm":
            return {}
        key = "defaults", str(model)
        return (yield from self._once(key, lambda: trials.defaults(self.root, model))) or {}

    def logprobs_mode(self, model: object) -> Steps[LogprobsMode | None]:
        """It costs two generations of one token."""
        key = "logprobs", str(model)
        return (yield from self._once(key, lambda: trials.logprobs_mode(self.root, model)))

    def streams_tokens(self, engine: str, model: object) -> Steps[bool]:
        """Whether a Chat stream has every id and logprob that a whole reply has."""
        if engine != "sglang":
            return True
        build = yield from self.build(engine)
        if build.version is not None:
            # With no parser, it leaves out the logprob of a token with no text, like the last.
            return build.version >= trials.SGLANG_STREAMS_IDS and build.has_parser is not False
        key = "streams", str(model)
        found = yield from self._once(key, lambda: trials.sglang_streams_ids(self.root, model))
        return found is not False

    def takes_later_system(self, model: object) -> Steps[bool]:
        """Whether its template allows a system message after the first. Qwen3.5's does not."""
        key = "later system", str(model)
        found = yield from self._once(key, lambda: trials.takes_later_system(self.root, model))
        return found is not False

    def recall(self, key: Hashable) -> Any:
        """What a call has shown in passing, such as that a route is missing. Or else `None`."""
        self._forget_if_it_was_quiet()
        return self._facts.get(key)

    def remember(self, key: Hashable, value: object) -> None:
        self._heard()
        if len(self._facts) >= _MOST_FACTS:
            self.forget()
        self._facts[key] = value

    def answered(self, record: Record) -> Record:
        """Take note of a reply, which shows that the server is up, and often which engine it is."""
        if record.status == "complete":
            self._heard()
            self._signed_by = record.engine if record.engine in ENGINES else self._signed_by
        return record

    def forget(self) -> None:
        self._facts = {}

    def _heard(self) -> None:
        self._forget_if_it_was_quiet()
        self._heard_at = time.monotonic()

    def _forget_if_it_was_quiet(self) -> None:
        if time.monotonic() - self._heard_at > QUIET_SECONDS:
            self.forget()

    def _once(self, key: Hashable, find_out: Callable[[], Steps[T]]) -> Steps[T | None]:
        """`None` if the server gave no lasting answer. The next call then asks again."""
        while (found := self.recall(key)) is None:
            own = _Claim(lapses=time.monotonic() + 2 * trials.TRIAL_SECONDS)
            claim = self._claims.setdefault(key, own)
            if claim is own:
                return (yield from self._find_out(key, find_out))
            if time.monotonic() > claim.lapses:
                self._claims.pop(key, None)
            yield Wait(_TURN_SECONDS)
            if self._claims.get(key) is not claim and self.recall(key) is None:
                # That call got no answer. To queue for the same would add up their timeouts.
                return (yield from self._find_out(key, find_out))
        fact: T = found[0]
        return fact

    def _find_out(self, key: Hashable, find_out: Callable[[], Steps[T]]) -> Steps[T | None]:
        try:
            fact = yield from find_out()
            self.remember(key, (fact,))  # in a tuple, as a fact can be `None`
            return fact
        except NoAnswer:
            return None
        finally:
            self._claims.pop(key, None)


def _listed_as(models: dict[str, ListedModel], model: object) -> ListedModel:
    """Most engines answer to any name, so an unlisted one is what the listed ones agree on."""
    entry = models.get(str(model))
    if entry is None:
        owners = {other.owner for other in models.values()}
        entry = ListedModel(owners.pop() if len(owners) == 1 else "", None)
    lengths = {other.context_length for other in models.values()} - {None}
    if entry.context_length is None and len(lengths) == 1:  # as for a LoRA adapter
        return entry._replace(context_length=lengths.pop())
    return entry
