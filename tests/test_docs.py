"""Every code block of the manual runs, top to bottom, against the stub engine."""

import ast
import inspect
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

import streamtap
from streamtap._core.findings import FindingKind
from streamtap.testing import SinkSuite, StubEngine
from tests.cli import run
from tests.engines.serving import serve

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def url():
    with serve(StubEngine()) as url:
        yield url


def run_python(code, page, names):
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    result = eval(compile(code, page.name, "exec", flags), names)
    if inspect.iscoroutine(result):
        anyio.run(lambda: result)


def run_suites(names):
    for suite in names.values():
        if inspect.isclass(suite) and SinkSuite in suite.__bases__:
            for test in (name for name in dir(suite) if name.startswith("test_")):
                getattr(suite(), test)(Path(tempfile.mkdtemp(dir=".")))


@each_page
def test_its_code_runs(page, url, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text().replace("http://127.0.0.1:8000", url), {}
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
        # `py` blocks need a framework, and `tests/live/test_recipes.py` runs them.
        assert language in ("python", "sh", "text", "py", "yaml", "toml")
        if language == "python":
            run_python(code, page, names)
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            done = run(*arguments)
            assert (program, done.returncode) == ("streamtap", 0), done.stderr
    run_suites(names)


@each_page
def test_its_links_lead_somewhere(page):
    for target, _, anchor in (
        x.partition("#") for x in re.findall(r"\]\((.+?)\)", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", file.read_text())
            assert anchor in [
                re.sub("[`,:]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_every_finding_is_documented_and_no_other():
    sources = (file.read_text() for file in Path(streamtap.__file__).parent.rglob("*.py"))
    made = {
        code for text in sources for code in re.findall(rf'{FindingKind.__name__}\(\s*"(\w+)', text)
    }
    assert set(re.findall(r"(?m)^\| `(\w+)`", (ROOT / "docs/findings.md").read_text())) == made


def test_the_demo_goes_from_an_agent_to_a_batch(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("root (exact), extends (exact)") == 4
    assert "input_ids      (4, " in printed and "gets 0 of those groups again" in printed
    assert streamtap.audit(tmp_path).trainable_share == 1


def undocumented(name, value):
    if not value.__doc__:
        yield name
    for member, it in inspect.getmembers(value) if inspect.isclass(value) else ():
        ours = getattr(getattr(it, "fget", it), "__module__", "") or ""
        is_method = inspect.isroutine(it) or isinstance(it, property)
        public = not member.startswith(("_", "test_"))
        if public and is_method and ours.startswith("streamtap") and not inspect.getdoc(it):
            yield f"{name}.{member}"


@pytest.mark.parametrize("module", [streamtap, streamtap.stages, streamtap.testing])
def test_every_public_name_has_a_docstring_and_is_in_the_reference(module):
    reference = (ROOT / "docs/reference.md").read_text()
    listed = re.findall(rf"(?m)^::: {module.__name__}\.(\w+)$", reference)
    assert sorted(listed) == sorted(module.__all__)
    assert [it for name in module.__all__ for it in undocumented(name, getattr(module, name))] == []


def test_the_example_streams_are_what_their_names_say():
    records = streamtap.replay(ROOT / "examples/streams")
    assert [record.choices[0].verdict for record in records] == ["exact", "partial"]
