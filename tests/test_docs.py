"""The docs' links lead somewhere, and their lists of options, extras and names are whole."""

import re
import tomllib
from pathlib import Path

import pytest

import grpo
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


def test_every_extra_is_on_the_install_page():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    rows = re.findall(r"^\| (.+?) \|", (ROOT / "docs/install.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(.+?)`", "".join(rows))) == set(project["optional-dependencies"])


def test_every_public_name_is_on_the_api_page():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^::: grpo\.(\w+)$", text, re.MULTILINE)) == set(grpo.__all__)
