import re
from pathlib import Path

import xnnlower
from xnnlower.backend.operators import table

ROOT = Path(__file__).parents[2]


def test_operator_table_is_current():
    assert (ROOT / "docs/operators.md").read_text().partition("| --- |\n")[2] == table.markdown(), "run: make docs"


def test_public_names_are_listed():
    api = (ROOT / "docs/api.md").read_text()
    assert [name for name in [*xnnlower.__all__, *xnnlower.runtime.__all__] if name not in api] == []


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
