"""References to files and sections, in the documentation and in error messages."""

import re

import pytest

from .helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("configs/*/README.md")])
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each_page
def test_page_names_existing_files(page):
    directories = "configs|tools|docs|examples|tests|mlt_mm"
    paths = re.findall(rf"(?<![\w/.])(?:{directories})/(?!mlt/)[\w./-]+\.(?:py|sh|md)\b", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@for_each_page
def test_page_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_source_names_existing_pages():
    sources = [path for name in ("mlt_mm", "configs", "tools") for path in (ROOT / name).rglob("*.py")]
    pages = {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source.read_text())}
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []
