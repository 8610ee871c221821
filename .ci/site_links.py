"""A MkDocs hook that gives a page of the site to each file or folder outside docs/ that is linked.

The pages link to ../src and ../examples, which works in the repository. The project has no public
address for the site to point at instead.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
SHOWN = {".py": "python", ".toml": "toml"}  # the files to which a folder's page links


def on_files(files, config):
    sources = [DOCS / file.src_uri for file in files.documentation_pages()]
    for source in sources:  # which grows
        text = _markdown(source)
        for target in [(source.parent / link).resolve() for link in LINK.findall(text)]:
            if _is_outside(target) and target not in sources:
                sources.append(target)
        if _is_outside(source):
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _uri(source), content=text, inclusion=hidden))
    return files


def on_page_markdown(markdown, page, **_):
    uri = Path(page.file.src_uri)
    is_ours = uri.parts[0] == "repository"
    folder = ROOT.joinpath(*uri.parent.parts[1:]) if is_ours else DOCS / uri.parent

    def in_site(link):
        target = (folder / link[0]).resolve()
        is_known = target.is_relative_to(ROOT) and target.exists()  # MkDocs reports the others
        return os.path.relpath(_uri(target), uri.parent) if is_known else link[0]

    return LINK.sub(in_site, markdown)


def _is_outside(path):
    return path.is_relative_to(ROOT) and not path.is_relative_to(DOCS) and path.exists()


def _uri(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _markdown(path):
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        return title + "".join(
            f"- [`{each.name}`]({path.name}/{each.name})\n"
            if each.suffix in SHOWN
            else f"- `{each.name}`\n"
            for each in sorted(path.iterdir())
            if each.name != "__pycache__"
        )
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"{title}``````{SHOWN.get(path.suffix, 'text')}\n{text}\n``````\n"
