"""Keep the prompts that a branch's parents trained on out of its held-out rows."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from grpo.config.settings import Config
from grpo.data import fingerprint, prompt_key
from grpo.errors import UserError
from grpo.records import Row
from grpo.storage.evaluations import EVALUATION, read_evaluation
from grpo.storage.folder import last_fork
from grpo.storage.parent import Parent
from grpo.storage.parsing import intact_lines
from grpo.storage.reading import read_record
from grpo.storage.schema import SAMPLES, WARM_PROMPTS, Fork, Prompts, TrainingSample

CLEAN = "For a clean verdict, give --eval-data rows that it never saw."


@dataclass(frozen=True)
class Seen:
    prompts: set[str]  # their hashes
    is_news: bool = False  # to the user
    with_warm_start: bool = False  # from a release that did not note its rows


TrainedOn = Callable[[list[Row]], Seen]  # from the rows that would be held out


def prompts_of(rows: Iterable[Row]) -> Prompts:
    return Prompts(hashes=sorted(set(map(_hash, rows))))


def named_by(fork: Fork | None) -> TrainedOn:
    """As it was found when the branch began."""
    return lambda held_out: Seen(set(fork.not_held_out if fork else ()))


def noted_in(folder: Path) -> TrainedOn:
    """A branch, or an evaluation that was saved with the settings of one."""
    if (folder / EVALUATION).is_file():
        return lambda held_out: Seen(set(read_evaluation(folder).not_held_out))
    return named_by(last_fork(folder))


def of_parent(parent: Parent, folder: Path) -> TrainedOn:
    """`folder` has its samples up to the fork, which include those of its own parents."""

    def trained_on(held_out: list[Row]) -> Seen:
        progress, forks = parent.progress, parent.header.forks
        known = named_by(forks[-1] if forks else None)(held_out)
        rest = [row for row in held_out if _hash(row) not in known.prompts]
        if fingerprint(rest) == progress.origin.held_out:  # and a long log need not be read
            return known
        has_samples = SAMPLES in progress.log_bytes and (folder / SAMPLES).is_file()
        lines = intact_lines(folder / SAMPLES, progress) if has_samples else ()
        sampled = _sampled_prompts(lines, held_out[0])
        if (folder / WARM_PROMPTS).is_file():
            return Seen(sampled | set(read_record(folder / WARM_PROMPTS, Prompts).hashes), True)
        return Seen(sampled, True, bool(progress.warm))

    return trained_on


def without_trained(
    config: Config, rows: list[Row], held_out: list[Row], trained_on: TrainedOn | None
) -> tuple[list[Row], list[Row], list[str], list[str]]:
    """(the training rows, the held-out rows, the hashes of those that moved, warnings)"""
    seen = trained_on(held_out) if trained_on else Seen(set())
    found = [row for row in held_out if _hash(row) in seen.prompts] if seen.prompts else []
    warnings = [f"The parent's warm start may have learned some of these held-out rows. {CLEAN}"]
    warnings *= seen.with_warm_start
    if not found:
        return rows, held_out, [], warnings
    count = f"The parent trained on the prompts of {len(found)} of {len(held_out)} held-out rows"
    if config.eval_data is not None or not _prompts_tell_apart(rows + held_out):
        text = f"{count}, the first at {found[0].source}. A gain on them may be only memory."
        return rows, held_out, [], warnings + [f"{text} {CLEAN}"] * seen.is_news
    if len(found) == len(held_out):
        raise UserError(f"{count}, so none is left to judge the branch by. {CLEAN}")
    rest = [row for row in held_out if _hash(row) not in seen.prompts]
    warnings += [f"{count}, so the branch trains on those, and holds out the rest."] * seen.is_news
    return rows + found, rest, prompts_of(found).hashes, warnings


def _prompts_tell_apart(rows: list[Row]) -> bool:
    """The tasks of an environment may differ only in their columns, which no log has."""
    return len(set(map(_hash, rows))) == len(set(map(prompt_key, rows)))


def _sampled_prompts(lines: Iterable[bytes], blank: Row) -> set[str]:
    samples = (TrainingSample.model_validate(json.loads(line)) for line in lines)
    return {_hash(replace(blank, prompt=sample.prompt), sample.images) for sample in samples}


def _hash(row: Row, images: list[str] | None = None) -> str:
    """Of what a sample says of its row."""
    images = [image.digest for image in row.images] if images is None else images
    text = " ".join([prompt_key(replace(row, identity="", images=())), *images])
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
