"""The manual's links lead somewhere, and the tests and targets that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("e2e/*.md"), *ROOT.glob("examples/*/*.md")]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_in(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_make_targets_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link
    rules = "".join(file.read_text() for file in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))
    targets = set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))
    assert set(re.findall(r"`make ([a-z][\w-]*)", page.read_text())) <= targets


def test_each_promise_names_a_test_that_exists():
    names = re.findall(r"`((?:tests/|e2e/|test_)[^`]+)`", (ROOT / "docs/promises.md").read_text())
    assert names
    assert [
        name for name in names if not ((ROOT / name).exists() or any(ROOT.glob(f"tests/**/{name}")))
    ] == []
