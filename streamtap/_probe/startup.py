"""What `streamtap serve` finds out of its engine before it listens."""

from collections.abc import Iterator

from .._core.errors import Error
from .endpoints import CHAT
from .probe import identify
from .server import ProbeError, Server
from .steered import SteeredServer

_NO_IDS = "The reply has no token ids"


def try_engine(server: Server, ask: str, model: str | None, *, supply: bool) -> Iterator[str]:
    """Yields what to tell the operator. Raises if no call could ever be trained on.

    An engine that does not answer is no error: it may still be starting, or want the agents' key.
    """
    try:
        model, engine = identify(server, model, None if ask == "auto" else ask)
    except ProbeError as error:
        yield f"The engine could not be tried: {error}. It will be on the first call."
        return
    if engine is None:
        yield "The engine is none that is known to give token ids. If it is, name it with --ask."
        return
    steered = SteeredServer(server, engine, model)
    build = " ".join(filter(None, [engine, steered.version()]))
    yield f"The engine is {build}, with model {server.quote(model)}."

    # On vLLM and SGLang, Messages and Responses are generated through Chat, and do as it does.
    apis = "Chat, Messages and Responses give" if engine in ("vllm", "sglang") else "Chat gives"
    streamed, whole = (steered.api(trial, {}) for trial in (CHAT.streamed(), CHAT))
    if all(_NO_IDS in (api.why_no_samples or "") for api in (streamed, whole)):
        raise Error(f"{whole.why_no_samples}. To record its calls all the same, pass --ask off")
    if streamed.samples and whole.samples:
        yield f"{apis} samples, streamed and whole."
    for api in (streamed, whole):
        if not api.samples:
            kind = "Streamed" if api.stream else "Whole"
            yield f"{kind} replies gave no sample: {api.why_no_samples}."
    if supply:
        yield "Supply works." if whole.supply else f"Supply does not work. {whole.why_no_supply}."
    yield from steered.missing_flags()
