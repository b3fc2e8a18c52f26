"""The example, and the manual's recipes for whichever frameworks are installed."""

import ast
import inspect
import re
from pathlib import Path

import anyio
import httpx
import pytest

import streamtap
from examples import embedded_gateway
from streamtap.testing import StubReply
from tests.engines.serving import serve

from .engine import ASK, CHAT

RECIPES = Path(__file__).parents[2] / "docs/recipes.md"


def test_the_embedded_gateway(engine, tmp_path):
    with serve(embedded_gateway.make_app(engine.url, tmp_path)) as url, httpx.Client() as http:
        http.post(f"{url}/llm/rollouts/7{CHAT}", json=ASK).raise_for_status()
        assert http.get(f"{url}/trainable").json() == {"share": 1}


def forecast(request):
    if "Sunny" in str(request):
        return "It is sunny."
    return StubReply(reasoning="Look it up.", tool_calls=[("weather", '{ "city" : "Oslo" }')])


@pytest.mark.parametrize("framework", ["agents", "pydantic_ai", "langgraph"])
def test_a_frameworks_tool_loop_is_one_sample(engine, tmp_path, monkeypatch, framework):
    pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    engine.reset(forecast)
    blocks = re.findall(r"(?ms)^```py\n(.*?)^```", RECIPES.read_text())
    (code,) = [block for block in blocks if re.search(rf"(?m)^(import|from) {framework}", block)]
    code = code.replace("http://127.0.0.1:8000", engine.url)
    result = eval(compile(code, "recipe", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    if inspect.iscoroutine(result):
        anyio.run(lambda: result)
    (rollout,) = streamtap.rollouts("runs/")
    assert ([link.kind for link in rollout.links], rollout.reward) == (["root", "extends"], 1)
    assert streamtap.audit("runs/").trainable_share == 1
