import re

from tests.support import ROOT
from tools import reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_lists_todays_options():
    page = reference.PAGE.read_text()
    assert "`--shape NAME" in page and page == reference.with_options(page), "run python -m tools.reference"


def test_every_link_leads_to_one_place():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))]
    targets = [(page.name, page.parent / file if file else page, anchor) for page, file, anchor in links]
    broken = [each for each in targets if not each[1].exists() or (each[2] and anchors(each[1]).count(each[2]) != 1)]
    assert len(links) > 100 and not broken


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
