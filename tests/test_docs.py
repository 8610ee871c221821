"""The docs' links lead somewhere, and the option table is whole."""

import re
from pathlib import Path

import pytest

from grpo.commands.cli import TRAINING_KEYS
from grpo.config.settings import flag

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_option_is_documented():
    text = (ROOT / "docs/train.md").read_text(encoding="utf-8")
    assert [key for key in TRAINING_KEYS if f"| `{flag(key)}`" not in text] == []
