"""Write the page of one run, or of several side by side."""

import base64
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib.resources import files
from itertools import chain, combinations
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from grpo.errors import UserError
from grpo.report.archive import Archive
from grpo.report.charts import axis_over, charts_of, some_are_left_out
from grpo.report.examples import OUTCOMES, read_pairs, read_steps, shorten
from grpo.report.signs import find_signs
from grpo.report.summary import MAX_NAMED_CURVES, RunSummary, read_run
from grpo.storage.files import PARTIAL, whole_file
from grpo.storage.reading import find_groups, read_thumbnail
from grpo.storage.schema import EVAL_SAMPLES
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
        summaries = [read_run(*named) for named in zip(folders, _names(folders), strict=True)]
        page = _page_of_one(*summaries) if len(summaries) == 1 else _page_of_several(summaries)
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


def _render(template: str, runs: Sequence[RunSummary], **values: object) -> bytes:
    results = [run.evaluation for run in runs if run.evaluation]
    changes = results + [result.same_ending for result in results if result.same_ending]
    common = {
        "runs": runs,
        "charts": charts_of(runs),
        "curve_limit": MAX_NAMED_CURVES if some_are_left_out(runs) else None,
        "change_axis": axis_over(end for c in changes for end in (*c.interval, c.change)),
    }
    page = _templates().get_template(template).render(common, **values)
    return page.encode("utf-8", "backslashreplace")


def _page_of_several(runs: Sequence[RunSummary]) -> Iterable[bytes]:
    warnings, settings = _comparison_warnings(runs), _differing_settings(runs)
    return [_render("several.html", runs, comparison_warnings=warnings, settings=settings)]


def _page_of_one(run: RunSummary) -> Iterable[bytes]:
    script = files("grpo.report").joinpath("templates/samples.js").read_text(encoding="utf-8")
    groups = find_groups(run.folder)
    signs, archive = find_signs(run, groups), Archive(run, groups)
    page = _render(
        "one.html",
        [run],
        run=run,
        outcomes=OUTCOMES,
        thumbnail=partial(read_thumbnail, run.folder),
        pairs=read_pairs(run.folder / EVAL_SAMPLES) if run.evaluation else None,
        steps=read_steps(run.folder, run.last_step),
        signs=signs,
        archive=archive,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # The samples come last, so that a browser shows the rest while it still reads them.
    content, end, rest = page.rpartition(b"</body>")
    return chain(
        [content, f"<script>{script}</script>\n".encode()], archive.elements(), [end, rest]
    )


def _differing_settings(runs: Sequence[RunSummary]) -> dict[str, list[Any]]:
    """One value for each run, and None where it has none."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "out")
    table = {key: [run.settings.get(key) for run in runs] for key in keys}
    return {key: values for key, values in table.items() if any(v != values[0] for v in values)}


def _comparison_warnings(runs: Sequence[RunSummary]) -> list[str]:
    """Why the runs' rewards cannot be compared, if they cannot."""
    found = []
    if sides := _sides(runs, lambda run: run.start and run.start.prompts):
        found.append(
            f"The runs were judged on different held-out prompts ({sides}), so their held-out "
            "rewards cannot be compared. Give them the same --eval-data."
        )
    if sides := _sides(runs, _rewards) or _sides(runs, _reward_names):
        found.append(
            f"The runs have different reward functions or weights ({sides}), so a higher reward "
            "in one does not mean a better model."
        )
    elif sides := _rewarded_differently(runs):
        found.append(
            f"The runs gave different rewards to the same answers before training ({sides}). The "
            "reward's code or the data's other columns differ, or the reward is random."
        )
    judged = [run for run in runs if run.is_judged]
    if sides := _sides(judged, _judging):
        found.append(
            "A judge's reward is against the run's own first answers, and the runs differ in "
            f"those, in the judge or in its rubric ({sides}). So a higher reward in one does not "
            "mean a better model."
        )
    if sides := _sides(runs, lambda run: run.settings.get("max_new_tokens")):
        found.append(
            f"The runs have different --max-new-tokens ({sides}), which can move the reward by "
            "itself."
        )
    if unknown := ", ".join(run.name for run in runs if not run.start):
        found.append(
            f"Some runs hold no held-out answers ({unknown}), so their prompts could not be "
            "compared."
        )
    return found


def _sides(runs: Sequence[RunSummary], view: Callable[[RunSummary], object]) -> str:
    """Such as "a, b against c", or "" if all agree. A run whose view is empty takes no side."""
    sides: dict[str, list[str]] = {}
    for run in runs:
        if seen := view(run):
            sides.setdefault(repr(seen), []).append(run.name)
    return " against ".join(map(", ".join, sides.values())) if len(sides) > 1 else ""


def _rewarded_differently(runs: Sequence[RunSummary]) -> str:
    starts = [(run.name, run.start) for run in runs if run.start]
    for (first, a), (second, b) in combinations(starts, 2):
        if a.answers == b.answers and a.rewards != b.rewards:
            return f"{first} against {second}"
    return ""


def _rewards(run: RunSummary) -> list[str]:
    """Each function with its weight, in any order."""
    functions, weights = run.settings.get("reward"), run.settings.get("reward_weight")
    if judging := run.settings.get("eval_reward"):
        functions, weights = judging, None
    if not isinstance(functions, list):
        functions = [functions] if functions else []
    if not isinstance(weights, list) or not weights:
        weights = [1.0] * len(functions)
    return sorted(map(repr, zip(functions, weights, strict=False)))


def _judging(run: RunSummary) -> object:
    return run.start and run.start.answers, *map(run.settings.get, ("judge_model", "judge_rubric"))


def _reward_names(run: RunSummary) -> list[str]:
    """The settings do not tell one Python object from another, but their names may."""
    return sorted(name for name in run.curves if name.startswith("reward/"))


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


def _write(out: Path, page: Iterable[bytes]) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        # A run and `grpo report` may write the same page at once, so each has its own draft.
        with whole_file(out, out.parent / f".report-{uuid.uuid4().hex}{PARTIAL}") as file:
            file.writelines(page)
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror}. Check the folder and its free space."
        ) from None
