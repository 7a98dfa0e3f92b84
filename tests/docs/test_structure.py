"""Checks the links, anchors and length of the documentation."""

import re

import pytest

from tests.docs.pages import MANUAL_PAGES, ROOT

ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("shop/*.md")])
MAX_WORD_COUNT = 16_000


def read_prose(page):
    """Return `page` without its code blocks, whose comments resemble headings."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def find_links(page):
    """Return the `(path, anchor)` of each relative link or image in `page`."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def find_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken_links = [
        f"{path.relative_to(ROOT)}#{anchor}"
        for path, anchor in find_links(page)
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert not broken_links, " ".join(broken_links)


def test_readme_links_to_every_manual_page():
    assert set(MANUAL_PAGES) <= {path for path, _ in find_links(ROOT / "README.md")}


def test_every_page_is_linked_from_another_page():
    linked_paths = {path for page in ALL_PAGES for path, _ in find_links(page) if path != page}
    assert set(ROOT.glob("docs/**/*.md")) <= linked_paths


def test_manual_is_within_word_limit():
    assert sum(len(page.read_text().split()) for page in MANUAL_PAGES) <= MAX_WORD_COUNT
