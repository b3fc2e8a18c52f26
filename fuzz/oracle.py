"""Compares a record with the truth, by the documented rules and with none of streamtap's code."""

from .truth import REASONING, ids_of, text_of


def carried(call, sample, which):
    """The sample's tokens that pass `which`, one of the wire's filters."""
    steps = [step for step in call.generation.steps if step.sample is sample]
    return [token for step in steps for token in which(step)] if which else []


def is_lossless(call):
    """Whether the engine itself sent all of the ids and logprobs of each choice, or none."""
    return all(
        carried(call, sample, which) in (sample.tokens, [])
        for sample in call.generation.samples
        for which in (call.wire.ids, call.wire.logprobs)
    )


def assert_equals_truth(record, call):
    wire, generation = call.wire, call.generation
    assert (record.dialect, record.status, record.error) == (wire.dialect, "complete", None)
    assert [choice.index for choice in record.choices] == [s.index for s in generation.samples]
    shared = generation.prompts[0] if _knows_prompts(call) and not generation.prompts[1:] else None
    assert record.prompt_token_ids == shared
    if wire.counts:
        assert record.usage.prompt_tokens == generation.prompt_tokens
        assert record.usage.completion_tokens == generation.completion_tokens
    else:
        assert record.usage is None
    for choice, sample in zip(record.choices, generation.samples, strict=True):
        _assert_same_content(choice, sample, call)
        _assert_same_tokens(choice, sample, call)
    if all(choice.verdict == "exact" and choice.aligned for choice in record.choices):
        assert record.findings == ()
    assert_explained(record)


def _knows_prompts(call):
    """The server sent the ids, or it counted those of the request, which has them as `prompt`."""
    reads_them = call.wire.dialect in ("openai.completions", "llamacpp.completion")
    return call.wire.prompt_ids or (call.knows_request and reads_them and call.wire.counts)


def _assert_same_content(choice, sample, call):
    wire = call.wire
    assert choice.text == text_of(sample.tokens)
    assert choice.reasoning == text_of(sample.tokens, REASONING)
    assert [(c.id, c.name, c.arguments) for c in choice.tool_calls] == [
        (c.id, c.name, c.arguments) for c in sample.calls
    ]
    assert choice.finish_reason == wire.finish(sample)
    assert choice.prompt_token_ids == (sample.prompt if _knows_prompts(call) else None)
    assert _spans(choice) == (sample.spans if wire.spans else None)


def _assert_same_tokens(choice, sample, call):
    with_id = carried(call, sample, call.wire.ids)
    with_logprob = carried(call, sample, call.wire.logprobs)
    assert list(choice.token_ids or ()) == ids_of(with_id)
    assert list(choice.logprobs or ()) == [token.logprob for token in with_logprob]
    assert [[rival.logprob for rival in top] for top in choice.top_logprobs or ()] == [
        [logprob for _, logprob in token.top] for token in with_logprob
    ]
    if not with_id:  # an empty list of ids may or may not be on the wire
        assert choice.verdict == ("absent" if choice.token_ids is None else "partial")
        return
    assert choice.aligned == (with_id == with_logprob)
    if call.wire.counts is None:
        assert choice.verdict == "unverified"
    else:
        counted = [sample] if call.wire.counts == "each" else call.generation.samples
        whole = all(carried(call, s, call.wire.ids) == s.tokens for s in counted)
        assert choice.verdict == ("exact" if whole else "partial")


def _spans(choice):
    if choice.weight_versions is None:
        return None
    return [{"version": s.version, "start": s.start, "end": s.end} for s in choice.weight_versions]


def assert_explained(record):
    """What holds for the record of any bytes at all."""
    verdicts = {choice.verdict for choice in record.choices}
    if record.status != "complete" or verdicts & {"partial", "conflict"}:
        assert record.findings
    assert record.status == "complete" or not verdicts & {"exact", "unverified"}
    indexes = [choice.index for choice in record.choices]
    assert indexes == sorted(set(indexes))
    for choice in record.choices:
        assert (choice.verdict == "absent") == (choice.token_ids is None)
        if choice.aligned:
            assert len(choice.logprobs) == len(choice.token_ids)
            assert all(-9999 < logprob < float("inf") for logprob in choice.logprobs)


def truth_of(generation):
    """Each choice's ids and logprobs."""
    return {
        sample.index: (ids_of(sample.tokens), [token.logprob for token in sample.tokens])
        for sample in generation.samples
    }


def assert_claims_are_true(record, truth):
    """Whatever happened to the stream, `exact` and `aligned` hold wherever they are claimed."""
    assert_explained(record)
    pairs = {pair for ids, logprobs in truth.values() for pair in zip(ids, logprobs, strict=False)}
    for choice in record.choices:
        if choice.verdict == "exact":
            ids, logprobs = truth[choice.index]
            assert choice.token_ids == ids, "falsely exact"
            assert not choice.aligned or choice.logprobs == logprobs, "falsely aligned"
        elif choice.aligned and all(len(ids) == len(values) for ids, values in truth.values()):
            claimed = set(zip(choice.token_ids, choice.logprobs, strict=True))
            assert claimed <= pairs, "falsely aligned"
