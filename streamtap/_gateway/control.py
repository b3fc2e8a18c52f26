"""The trainer's routes. An agent that could call them would reward itself."""

import hmac
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import anyio.to_thread

from .._core.errors import Error, UsageError
from .._core.json import dumps
from .._ledger import Ledger
from .._ledger.episodes.attempts import (
    UnknownEpisode,
    episode_progress,
    episode_state,
    finish_attempt,
    start_attempt,
)
from .._ledger.episodes.episode import EpisodeConflict
from .._live.asgi import Receive, Scope, Send, header
from .answers import Refusal, answer
from .endings import Endings
from .requests import checked_rollout, parse_object, read_body

Fields = dict[str, Any]

_FIELDS = {
    "start": ("group", "labels", "sampling", "train"),
    "finish": ("reward", "rewards", "failed", "retry"),
}
_MAX_BODY_BYTES = 1 << 16


class Control:
    """An episode lives in the ledger and nowhere else, so any worker can end it."""

    def __init__(
        self, ledger: Ledger, key: str | None, endings: Endings, counts: Counter[tuple[str, str]]
    ) -> None:
        self._ledger = ledger
        self._key = key.encode() if key else None
        self._endings = endings
        self._counts = counts

    async def start(self, rollout: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        """With no `rollout`, it makes an id that no other agent can guess."""
        fields = await self._fields("start", scope, receive)
        rollout = secrets.token_hex(16) if rollout is None else checked_rollout(rollout)
        was_known = await _in_thread(self._step, start_attempt, rollout, fields) is not None
        self._counts["episodes", "started"] += not was_known
        base_url = f"{_url_of(scope)}/rollouts/{quote(rollout, safe='')}"
        await answer(send, 200, dumps({"id": rollout, "rollout": rollout, "base_url": base_url}))

    async def finish(self, rollout: str, scope: Scope, receive: Receive, send: Send) -> None:
        fields = await self._fields("finish", scope, receive)
        before = await _in_thread(self._step, finish_attempt, checked_rollout(rollout), fields)
        self._endings.stop(rollout)
        if before in (None, "open"):
            self._counts["episodes", "failed" if fields.get("failed") else "finished"] += 1
        await answer(send, 200, dumps({"id": rollout, "rollout": rollout}))

    async def show(self, rollout: str, scope: Scope, send: Send) -> None:
        self._check_key(scope)
        state, calls = await _in_thread(episode_progress, self._ledger, checked_rollout(rollout))
        shown = {"status": state.status, "group": state.group, "rewards": state.rewards}
        await answer(send, 200, dumps({"id": rollout, **shown, "calls": calls}))

    def _step(self, step: Callable[..., object], rollout: str, fields: Fields) -> str | None:
        """Returns the episode's status before it, by which a repeated step is counted once."""
        before = episode_state(self._ledger, rollout)
        step(self._ledger, rollout, **fields)
        return None if before is None else before.status

    async def _fields(self, action: str, scope: Scope, receive: Receive) -> Fields:
        self._check_key(scope)
        if scope["method"] != "POST":
            raise Refusal(405, f"{action} takes only POST")
        fields = parse_object(await read_body(scope, receive, _MAX_BODY_BYTES) or b"{}")
        # A misspelt `reward` would otherwise end the episode, for good, with none.
        if unknown := fields.keys() - _FIELDS[action]:
            raise Refusal(400, f"{action} takes {', '.join(_FIELDS[action])}, not {min(unknown)!r}")
        if scope.get("query_string"):
            raise Refusal(400, f"{action} takes its fields in a JSON body, not in the query")
        return {name: value for name, value in fields.items() if value is not None}

    def _check_key(self, scope: Scope) -> None:
        if self._key is None:
            raise Refusal(403, "Episodes are off: start the gateway with STREAMTAP_CONTROL_KEY set")
        scheme, _, key = header(scope.get("headers", ()), b"authorization").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self._key):
            raise Refusal(401, "This route needs `Authorization: Bearer` with the control key")


async def _in_thread(work: Callable[..., Any], *arguments: object) -> Any:
    try:
        return await anyio.to_thread.run_sync(work, *arguments)
    except UnknownEpisode as error:
        raise Refusal(404, str(error)) from error
    except EpisodeConflict as error:
        raise Refusal(409, str(error)) from error
    except UsageError as error:
        raise Refusal(400, str(error)) from error
    except (Error, OSError) as error:
        raise Refusal(503, str(error)) from error


def _url_of(scope: Scope) -> str:
    """The gateway's, as the trainer reached it."""
    host = header(scope.get("headers", ()), b"host")
    host = host or ":".join(map(str, scope.get("server") or ("localhost",)))
    return f"{scope.get('scheme', 'http')}://{host}{quote(scope.get('root_path', '').rstrip('/'))}"
