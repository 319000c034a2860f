"""The manual's links lead somewhere, and the README lists its pages."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them."""
    tokens, found = tokens_of(page), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            found.append(re.sub(r"[^\w\- ]", "", heading.content.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:at].count(name)) else name for at, name in enumerate(found)}


def links_of(page):
    """Each relative link and image, as a file and an anchor."""
    inline = (child for token in tokens_of(page) for child in token.children or ())
    addresses = filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline))
    parts = (address.partition("#") for address in addresses if "://" not in address)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.is_file() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links_of(PAGES[0])}
