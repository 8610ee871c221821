"""Write the page of one run, or of several side by side."""

import os
import uuid
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from grpo.errors import UserError
from grpo.report.axes import axis_over
from grpo.report.charts import charts_of, some_are_left_out
from grpo.report.contrast import cautions, differing_settings
from grpo.report.examples import OUTCOMES, read_pairs, read_steps
from grpo.report.summary import MAX_NAMED_CURVES, RunSummary, read_run
from grpo.report.texts import shorten
from grpo.storage.files import PARTIAL, replace_file
from grpo.storage.schema import EVAL_SAMPLES, SAMPLES
from grpo.storage.thumbnails import read_thumbnail
from grpo.utils.terminal import printable

MAX_RUNS = 24  # the styles have 8 colours and 3 kinds of line


def write_report(runs: Sequence[Path], out: Path) -> None:
    """`out` appears whole or not at all."""
    folders = list({os.path.realpath(folder): folder for folder in runs}.values())
    if not 1 <= len(folders) <= MAX_RUNS:
        raise UserError(f"A report takes 1 to {MAX_RUNS} runs, not {len(folders)}.")
    if os.path.isdir(out) or (os.path.exists(out) and out.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"{out} exists and is not an HTML file. Give --out a name such as a.html.")
    try:
        page = _render([read_run(*named) for named in zip(folders, _names(folders), strict=True)])
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or 'a run'}: {error.strerror}. Check the file."
        ) from None
    _write(out, page)


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("grpo.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": _number, "share": _share, "shorten": shorten}
    return templates


def _render(runs: Sequence[RunSummary]) -> str:
    templates = _templates()
    results = [run.evaluation for run in runs if run.evaluation]
    changes = results + [result.same_ending for result in results if result.same_ending]
    common = {
        "runs": runs,
        "charts": charts_of(runs),
        "curve_limit": MAX_NAMED_CURVES if some_are_left_out(runs) else None,
        "change_axis": axis_over(end for c in changes for end in (*c.interval, c.change)),
    }
    if len(runs) > 1:
        return templates.get_template("several.html").render(
            common, cautions=cautions(runs), settings=differing_settings(runs)
        )
    (run,) = runs
    return templates.get_template("one.html").render(
        common,
        run=run,
        outcomes=OUTCOMES,
        thumbnail=partial(read_thumbnail, run.folder),
        pairs=read_pairs(run.folder / EVAL_SAMPLES) if run.evaluation else None,
        steps=read_steps(run.folder / SAMPLES, run.last_step),
    )


def _visible(value: object) -> object:
    """Every value passes here on its way to the page, so none can hide or reorder text."""
    return value if isinstance(value, Markup) else printable(str(value))


def _number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "none"
    if value == 0:
        return "0.000"
    sign = "+" if signed else ""
    text = f"{value:{sign}.3f}" if 0.001 <= abs(value) < 1e6 else f"{value:{sign}.2e}"
    return text.replace("-", "\N{MINUS SIGN}")


def _share(value: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return "under 1%" if 0 < value < 0.01 else "over 99%" if 0.99 < value < 1 else f"{value:.0%}"


def _write(out: Path, page: str) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # A run and `grpo report` may write the same page at once, so each has its own draft.
        replace_file(out, page, out.parent / f".report-{uuid.uuid4().hex}{PARTIAL}")
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror}. Check the folder and its free space."
        ) from None
