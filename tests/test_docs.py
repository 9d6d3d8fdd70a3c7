"""The README and the docs: their examples run as a reader would run them, and their links hold."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from opperf_ml import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "models" / "README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A recipe's block begins with the path of the file that the reader is to make.
NEW_FILE = re.compile(r"^# (opperf_ml/[\w/]+)\.py$", re.MULTILINE)
NAMED_PATH = re.compile(r"(?<![\w/.-])(?:opperf_ml|experiments|examples|scripts|tests)/[\w/.-]*\w")
PLACEHOLDER = re.compile(r"/(NAME|KIND)\.py")
# A recipe that builds on another needs that one's files too.
BUILDS_ON = {"architecture.md": "layer.md"}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return BLOCK.findall(page.read_text())


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    """Each link within the repository, as a path and an anchor, which may be empty."""
    for target in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_python(text, namespace, monkeypatch):
    if new_file := NEW_FILE.match(text):
        module = ModuleType(new_file[1].replace("/", "."))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        namespace = vars(module)
    exec(text, namespace)


def check_command(line, language, run):
    program, *words = shlex.split(line, comments=True) or [""]
    if program == "opperf-ml" and language == "sh":
        outcome = run(*words)
        assert outcome.status == 0, f"{line}: {outcome.err}"
    elif program == "opperf-ml":
        cli._parser(words).parse_args(words)
    elif program == "make":
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_the_examples_work(page, run, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    earlier = blocks(page.with_name(BUILDS_ON[page.name])) if page.name in BUILDS_ON else []
    namespace = {}
    for language, text in earlier + blocks(page):
        if language == "python":
            run_python(text, namespace, monkeypatch)
        elif language in ("", "sh"):
            for line in text.splitlines():
                check_command(line, language, run)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_named_files_exist(page):
    text = page.read_text()
    to_be_made = {
        f"{stem}.py"
        for language, block in blocks(page)
        if language == "python"
        for stem in NEW_FILE.findall(block)
    }
    named = {path for path in NAMED_PATH.findall(text) if not PLACEHOLDER.search(path)}
    assert [path for path in named - to_be_made if not (ROOT / path).exists()] == []


def test_every_page_is_linked_from_the_readme_or_the_list_of_recipes():
    contents = (ROOT / "README.md", ROOT / "docs" / "development.md")
    linked = {path for page in contents for path, _ in links(page)}
    assert set(PAGES) - linked == {ROOT / "README.md"}
