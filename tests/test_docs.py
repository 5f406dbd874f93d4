"""What the README and the manual link to, run and name must exist."""

import pkgutil
import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from hitfast.cli import app
from hitfast.cli.mask_options import spread_classes

ROOT = Path(__file__).parents[1]
COMMANDS = get_command(app).commands
OPTIONS = {name for command in COMMANDS.values() for p in command.params for name in p.opts + p.secondary_opts}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = {"hitfast": "hitfast", "ops": "hitfast.ops", "hnn": "hitfast.nn"}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code(page, *languages):
    """The blocks in these languages, and all inline code."""
    return [t.content for t in tokens(page) if t.type == "code_inline" or (t.type == "fence" and t.info in languages)]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@every_page
def test_links_resolve(page):
    for token in tokens(page):
        if (link := token.attrGet("href") or token.attrGet("src")) and "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {token.attrGet("href") for token in tokens(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= linked


@every_page
def test_sample_commands_parse(page):
    for block in (token.content for token in tokens(page) if token.info in ("sh", "console")):
        for line in re.findall(r"\bhitfast (.*)", block.replace("\\\n", "")):
            name, *arguments = shlex.split(line, comments=True)
            COMMANDS[name].make_context(name, spread_classes(arguments))


@every_page
def test_commands_and_options_in_the_text_exist(page):
    for text in code(page):
        if command := re.match(r"hitfast ([a-z-]+)", text):
            assert command[1] in COMMANDS, text
        if command or text.startswith("--"):
            assert set(re.findall(r"--[a-z][a-z-]*", text)) <= OPTIONS, text


@every_page
def test_python_names_and_cited_tests_exist(page):
    for text in code(page, "python"):
        for package, rest in re.findall(rf"(?<![\w./])({'|'.join(PACKAGES)})((?:\.\w+)+)", text):
            pkgutil.resolve_name(PACKAGES[package] + rest)
        if re.fullmatch(r"(tests|scripts)/[\w./*-]+", text):
            assert any(ROOT.glob(text)), text
