"""A record in a few lines, for people."""

from collections.abc import Iterator

from .._core.record import Choice, Record
from .._view.text import clip, count, visible

_PREVIEW = 200


def record_text(record: Record) -> str:
    return "".join(visible(line) + "\n" for line in _lines(record))


def _lines(record: Record) -> Iterator[str]:
    about = [record.dialect or "unknown dialect", record.model, record.status]
    yield f"{record.source}  " + "  ".join(filter(None, about))
    if record.prompt_token_ids is not None:
        yield f"  prompt    {count(len(record.prompt_token_ids), 'id')}"
    for choice in record.choices:
        yield f"  choice {choice.index}  {choice.verdict}: {', '.join(_facts(choice))}"
        said = [("reasoning", choice.reasoning), ("text", choice.text)]
        said += [("tool call", f"{call.name}({call.arguments})") for call in choice.tool_calls]
        yield from (f"    {name:<10}{clip(text, _PREVIEW)}" for name, text in said if text)
    for finding in record.findings:
        several = finding.choice is not None and len(record.choices) > 1
        yield f"  ! {finding.code}{f' (choice {finding.choice})' * several}: {finding.message}"


def _facts(choice: Choice) -> Iterator[str]:
    yield "no ids" if choice.token_ids is None else count(len(choice.token_ids), "id")
    if choice.logprobs is None:
        yield "no logprobs"
    elif choice.aligned:
        yield "logprobs aligned"
    else:
        yield f"{count(len(choice.logprobs), 'logprob')} not aligned"
    if choice.weight_versions:
        yield "weights " + " then ".join(span.version for span in choice.weight_versions)
    if choice.finish_reason:
        yield f"finish {choice.finish_reason}"
