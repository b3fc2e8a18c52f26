"""`start` and `finish`: the trainer's routes. An agent that could call them would reward itself."""

import hmac
from typing import Any

import anyio.to_thread
import orjson

from .._core.errors import Error, UsageError
from .._ledger import Ledger
from .._ledger.episodes.attempts import UnknownEpisode, finish_attempt, start_attempt
from .._ledger.episodes.episode import EpisodeConflict
from .._live.served import Receive, Scope, Send, header
from .admission import checked_rollout, parse_object, read_body
from .answers import Refusal, answer

_FIELDS = {"start": ("group",), "finish": ("reward", "failed")}
_MAX_BODY_BYTES = 1 << 16


class Control:
    """It keeps nothing but the key. An episode lives in the ledger, so any worker can end it."""

    def __init__(self, ledger: Ledger, key: str | None) -> None:
        self._ledger = ledger
        self._key = key.encode() if key else None

    async def serve(
        self, action: str, rollout: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._check_key(scope)
        if scope["method"] != "POST":
            raise Refusal(405, f"{action} takes only POST")
        fields = parse_object(await read_body(scope, receive, _MAX_BODY_BYTES) or b"{}")
        # A misspelt `reward` would otherwise end the episode, for good, with none.
        if unknown := fields.keys() - _FIELDS[action]:
            known = " and ".join(_FIELDS[action])
            raise Refusal(400, f"{action} takes {known}, not {min(unknown)!r}")
        if scope.get("query_string"):
            raise Refusal(400, f"{action} takes its fields in a JSON body, not in the query")
        act = self._start if action == "start" else self._finish
        try:
            await anyio.to_thread.run_sync(act, checked_rollout(rollout), fields)
        except UnknownEpisode as error:
            raise Refusal(404, str(error)) from error
        except EpisodeConflict as error:
            raise Refusal(409, str(error)) from error
        except UsageError as error:
            raise Refusal(400, str(error)) from error
        except Error as error:
            raise Refusal(503, str(error)) from error
        await answer(send, 200, orjson.dumps({"rollout": rollout}))

    def _check_key(self, scope: Scope) -> None:
        if self._key is None:
            raise Refusal(403, "Episodes are off: start the gateway with STREAMTAP_CONTROL_KEY set")
        scheme, _, key = header(scope.get("headers", ()), b"authorization").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._key):
            raise Refusal(401, "This route needs `Authorization: Bearer` with the control key")

    def _start(self, rollout: str, fields: dict[str, Any]) -> None:
        start_attempt(self._ledger, rollout, group=fields.get("group"))

    def _finish(self, rollout: str, fields: dict[str, Any]) -> None:
        reward, failed = fields.get("reward"), fields.get("failed")
        if not isinstance(failed, bool | None):
            raise UsageError(f"failed must be true or false, not {failed!r}")
        finish_attempt(self._ledger, rollout, reward=reward, failed=bool(failed))
