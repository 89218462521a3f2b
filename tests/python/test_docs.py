"""The manual's links, anchors and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "bench/README.md"])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """GitHub keeps a heading's letters, digits and hyphens, and turns its spaces into hyphens."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Yields each relative link's text, file and anchor."""
    for link in re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


@each_page
def test_relative_links_resolve(page):
    broken = [
        link for link, file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_the_source_paths_that_a_page_names_exist(page):
    paths = re.findall(
        r"`((?:src|include|tests|tools|bench|examples|python/(?:blockscale|shim))/[a-z0-9_./]+)`", prose(page)
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_comments_name_exist():
    sources = (path for folder in ("src", "include") for path in (ROOT / folder).rglob("*") if path.is_file())
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for _, file, _ in links(page) if file != page}
    assert set(PAGES) - linked <= {ROOT / "README.md"}


def test_the_table_of_environment_variables_has_all_that_the_library_reads():
    sources = "".join(path.read_text() for path in ROOT.glob("src/**/*.cpp"))
    read = set(re.findall(r'(?:is_switched_on|setting|getenv)\("(BLOCKSCALE_\w+)"\)', sources))
    assert read
    assert read <= set(re.findall(r"^\| `(\w+)`", (ROOT / "docs/environment.md").read_text(), flags=re.MULTILINE))
