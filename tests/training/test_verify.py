"""`streamtap verify`, against a made-up model whose logprob for an id depends on the id before."""

import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import streamtap
from streamtap import Logprobs, WeightSpan
from streamtap._cli import main
from tests.engines.serving import serve
from tests.ledger.stores import write
from tests.records import record

VOCABULARY = 1000


def true_logprobs(ids):
    return [
        None,
        *(-((before * 7 + id) % 40) / 4 for before, id in pairwise(ids)),
    ]


def sampled(prompt, ids, *, off_by=0.0, spans=None, model="m", version="v2", **settings):
    """A call with the model's true logprobs, but for the last, which is `off_by` too low."""
    made = record(prompt, ids, version=version, request=settings, rollout=str([*prompt, *ids]))
    logprobs = true_logprobs([*prompt, *ids])[len(prompt) :]
    logprobs[-1] -= off_by
    (choice,) = made.choices
    choice = replace(
        choice, logprobs=Logprobs(logprobs), weight_versions=spans or choice.weight_versions
    )
    return replace(made, choices=(choice,), model=model)


class Engine:
    def __init__(self):
        self.owner, self.version, self.scored = "vllm", "v2", []
        routes = {"/v1/completions": self.vllm, "/generate": self.sglang, "/detokenize": self.spell}
        posts = [Route(path, answer, methods=["POST"]) for path, answer in routes.items()]
        self.app = Starlette(routes=[Route("/v1/models", self.models), *posts])

    async def models(self, _):
        return JSONResponse({"data": [{"id": "m", "owned_by": self.owner}]})

    async def spell(self, request):
        return JSONResponse({"text": "a" * ((await request.json())["tokens"][0] < VOCABULARY)})

    async def vllm(self, request):
        self.scored.append(ids := (await request.json())["prompt"])
        if max(ids) >= VOCABULARY:
            return JSONResponse({"error": {"message": "out of vocabulary"}}, 400)
        pairs = zip(ids[1:], true_logprobs(ids)[1:], strict=True)
        scores = [None, *({id: {"logprob": logprob}} for id, logprob in pairs)]
        spans = self.version and [{"version": self.version, "start": 0, "end": 1}]
        return JSONResponse({"choices": [{"prompt_logprobs": scores, "weight_versions": spans}]})

    async def sglang(self, request):
        body = await request.json()
        self.scored.append(ids := body["input_ids"])
        first, *rest = list(zip(true_logprobs(ids), ids, strict=True))[body["logprob_start_len"] :]
        meta = {"input_token_logprobs": [(None, first[1]), *rest], "weight_version": self.version}
        return JSONResponse({"meta_info": meta})


@pytest.fixture(scope="module")
def served():
    engine = Engine()
    with serve(engine.app) as url:
        yield engine, url


@pytest.fixture(params=["vllm", "sglang"])
def engine(request, served):
    served[0].owner, served[0].version, served[0].scored = request.param, "v2", []
    return served[0]


@pytest.fixture
def verify(engine, served, tmp_path, capsys):
    def run(records, *flags):
        write(tmp_path / "runs", records)
        status = main(["verify", str(tmp_path / "runs"), served[1], "--json", *flags])
        return status, json.loads(capsys.readouterr().out)

    return run


def test_true_logprobs_pass_over_several_turns(verify):
    first = sampled([1, 2], [3, 4])
    second = replace(sampled([1, 2, 3, 4, 5], [6], off_by=0.03), labels=first.labels)
    status, found = verify([first, second])
    assert (status, found["tokens"], found["skipped"]) == (0, 3, {})
    assert (found["largest_gap"], found["mean_gap"]) == pytest.approx((0.03, 0.01))


def test_one_wrong_token_fails_and_is_named(verify):
    wrong = sampled([1], [5, 6, 7], off_by=2)
    status, found = verify([sampled([2], range(100)), wrong])
    worst = found["worst"][0]
    assert (status, worst["call"], worst["position"], worst["id"]) == (1, wrong.id, 2, 7)
    assert verify([], "--tolerance", "2.5")[0] == 0


@pytest.mark.parametrize(
    ("unlike", "reason"),
    [
        ({"version": "v1"}, "other_weights"),
        ({"temperature": 0.6}, "temperature"),
        ({"top_p": 0.9}, "filtered"),
        ({"logit_bias": {"5": 9}}, "filtered"),
        ({"model": "judge"}, "other_model"),
        ({"use_beam_search": True}, "not_sampled"),
    ],
)
def test_only_like_is_compared_with_like(verify, unlike, reason):
    status, found = verify([sampled([1], [5, 6], off_by=3, **unlike)])
    assert (status, found["tokens"], found["skipped"]) == (1, 0, {reason: 2})
    status, found = verify([sampled([2], [7], temperature=1.0, top_p=1.0)])
    assert (status, found["tokens"], found["skipped"]) == (0, 1, {reason: 2})


def test_the_user_can_vouch_for_raw_logprobs_and_for_a_models_other_name(verify):
    call = sampled([1], [5, 6], temperature=0.6, top_k=5, model="alias")
    assert verify([call], "--raw-logprobs", "--model", "alias")[1]["tokens"] == 2


@pytest.mark.parametrize(
    ("off_by", "tokens", "skipped"),
    [(0, 2, {"other_weights": 1}), (1, 0, {"other_weights": 1, "stale_cache": 2})],
)
def test_after_a_change_of_weights_in_mid_reply_only_agreement_counts(
    verify, off_by, tokens, skipped
):
    spans = WeightSpan("v1", 0, 1), WeightSpan("v2", 1, 3)
    _, found = verify([sampled([1], [5, 6, 7], spans=spans, off_by=off_by)])
    assert (found["tokens"], found["skipped"]) == (tokens, skipped)


def test_a_server_that_names_no_version_is_not_matched_with_one_of_several(verify, engine):
    engine.version = None
    assert verify([sampled([1], [5])])[1]["unversioned_tokens"] == 1
    assert verify([sampled([2], [5], version="v1", off_by=3)])[1]["skipped"] == {
        "weights_unknown": 2
    }
    assert verify([], "--weight-version", "v2")[0] == 0


def test_the_user_names_the_weights_of_a_server_that_was_started_from_a_checkpoint(verify, engine):
    engine.version = "default"
    calls = [sampled([1], [5], version="default", off_by=3), sampled([2], [5, 6], version="v7")]
    status, found = verify(calls, "--weight-version", "v7")
    assert (status, found["tokens"], found["skipped"]) == (0, 2, {"other_weights": 1})
    engine.version = "v8"  # a name of its own is better evidence than the flag
    assert verify([], "--weight-version", "v7")[1]["skipped"] == {"other_weights": 3}


def test_an_id_that_the_model_lacks_fails_the_run_and_never_reaches_sglang(verify, engine):
    status, found = verify([sampled([1], [VOCABULARY]), sampled([2], [5])])
    assert (status, found["tokens"], found["skipped"]) == (1, 1, {"refused": 1})
    assert ([1, VOCABULARY] in engine.scored) == (engine.owner == "vllm")


def test_a_share_is_scored_and_a_seed_repeats_it(verify, engine):
    _, found = verify([sampled([n], [5]) for n in range(1, 21)], "--share", "0.25", "--seed", "1")
    verify([], "--share", "0.25", "--seed", "1")
    assert (found["tokens"], found["skipped"]) == (5, {"not_chosen": 15})
    assert engine.scored[:5] == engine.scored[5:]


def test_the_report_in_words_says_what_it_skipped_and_why(engine, served, tmp_path, capsys):
    write(tmp_path / "runs", [sampled([1], [5], off_by=0.5), sampled([2], [6], temperature=2)])
    assert main(["verify", str(tmp_path / "runs"), served[1]]) == 1
    out, err = capsys.readouterr()
    assert "Largest gap 0.5, mean gap 0.5." in out and "past the tolerance of 0.1" in err
    assert "Skipped 1 token as temperature: " in out and "--raw-logprobs" in out


def noisy(count, scale, *, fault=lambda at, logprob: logprob, first=1):
    """Samples whose logprobs are rounded up or down by about `scale`, and then given a fault."""
    draw = random.Random(first)
    for number in range(first, first + count):
        made = sampled([number], [draw.randrange(VOCABULARY) for _ in range(100)])
        (choice,) = made.choices
        rounded = (it + draw.gauss(0, scale) * (it < -1) for it in choice.logprobs)
        logprobs = Logprobs([fault(at, it) for at, it in enumerate(rounded)])
        yield replace(made, choices=(replace(choice, logprobs=logprobs),))


@pytest.mark.parametrize("scale", [0.05, 0.2])
def test_rounding_passes_and_is_measured_and_one_faulty_sample_among_it_fails(verify, scale):
    status, found = verify(noisy(8, scale))
    assert status == 0 and 0.1 < found["largest_gap"] < found["tolerance"]
    assert found["noise"] == pytest.approx(0.6745 * scale, rel=0.25)  # the median of |N(0, 1)|
    assert verify([], "--tolerance", "0.1")[0] == 1
    (wrong,) = noisy(1, scale, first=50, fault=lambda at, it: it - 14 * scale * (at == 7))
    status, found = verify([wrong])
    assert (status, found["worst"][0]["call"], found["worst"][0]["position"]) == (1, wrong.id, 7)


@pytest.mark.parametrize(
    "fault",
    [
        lambda at, logprob: logprob - 3 * (at == 7),
        lambda at, logprob: logprob - 0.15,
        lambda at, logprob: logprob * 1.04,
        lambda at, logprob: logprob + (-1) ** at * (logprob < -2),
    ],
    ids=["one token", "an offset", "a scale", "every token far off"],
)
def test_a_fault_in_every_sample_does_not_pass_as_noise(verify, fault):
    assert verify(noisy(8, 0.05, fault=fault))[0] == 1


def test_a_noisy_sample_among_exact_ones_is_a_fault(verify):
    assert verify([*noisy(3, 0), *noisy(1, 0.1, first=50)])[0] == 1


def test_logprobs_that_are_known_to_be_raw_are_compared_at_any_temperature(verify):
    call = replace(sampled([1], [5, 6], temperature=0.6), logprobs_mode="raw")
    assert verify([call])[1]["tokens"] == 2


def test_a_server_that_cannot_score_is_named(served, tmp_path, capsys):
    served[0].owner = "llamacpp"
    streamtap.Ledger(tmp_path / "runs").close()
    assert main(["verify", str(tmp_path / "runs"), served[1]]) == 2
    assert "neither vLLM nor SGLang" in capsys.readouterr().err
