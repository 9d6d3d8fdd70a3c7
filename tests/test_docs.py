"""The examples in the README and docs, run as a reader would run them."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from opperf_ml import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "models" / "README.md"]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_examples_work(page, run, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, namespace)
        for line in text.splitlines() if language in ("", "sh") else ():
            program, *words = shlex.split(line, comments=True) or [""]
            if program == "opperf-ml" and language == "sh":
                done = run(*words)
                assert done.status == 0, f"{line}: {done.err}"
            elif program == "opperf-ml":
                cli._parser(words).parse_args(words)
            elif program == "make":
                assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_named_scripts_exist(page):
    text = page.read_text()
    paths = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths += [ROOT / script for script in re.findall(r"experiments/\w+\.py", text)]
    assert [path for path in paths if not path.exists()] == []
