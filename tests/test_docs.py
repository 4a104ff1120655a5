"""The manual against the product: its links, its commands, and the tests that its promises name."""

import json
import re
import shlex

import pytest

import tiny
from bench import publish
from support.command_line import parse

DOCS = sorted(tiny.ROOT.glob("docs/**/*.md"))
assert DOCS, "docs/ holds no page"
PAGES = [tiny.ROOT / "README.md", tiny.ROOT / "examples" / "README.md", *DOCS]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(tiny.ROOT)))


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_in(target)), (file, anchor)


@each_page
def test_commands_have_no_mistake_and_name_files_that_are_there(page, capsys):
    text = page.read_text().replace("\\\n", "")
    for arguments in re.findall(r"(?m)^    (?:python|torchrun).* (?:train|data|generate|export)\.py (.*)", text):
        assert parse(shlex.split(arguments, comments=True)).model
    assert not capsys.readouterr().err
    for name in re.findall(r"\b(?:examples|bench|support|extras|layers|tests)/[\w/]+\.(?:py|jsonl|patch|sbatch)", text):
        assert (tiny.ROOT / name).exists() or name.startswith("bench/") and name.endswith(".jsonl"), name


def test_each_promise_names_a_test():
    table = PAGES[0].read_text().partition("## What it promises")[2].partition("\n## ")[0]
    _header, _rule, *promises = re.findall(r"(?m)^\|.*\|(.*)\|$", table)
    tests = "".join(path.read_text() for path in tiny.ROOT.glob("tests/**/test_*.py"))
    assert tests and promises and all(f"def {cell.strip(' `')}(" in tests for cell in promises)


def test_the_manual_can_be_read_in_an_afternoon():
    without_option_tables = [page.read_text().partition("<!-- From here on")[0] for page in [PAGES[0], *DOCS]]
    assert len(" ".join(without_option_tables).split()) <= 12_000


def test_the_published_speeds_are_the_recorded_ones():
    records = json.loads(publish.RECORDS.read_text())
    assert set(publish.HEADLINE) <= set(records)
    for page, text in publish.pages(records).items():
        assert page.read_text() == text, f"{page} is out of date. Run: python bench/publish.py"
