"""Pack a run's samples into its page, for templates/samples.js to read.

A small index has the numbers of each sample. The texts lie on shelves, in compressed chunks, of
which the browser opens only those that it needs.
"""

import base64
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.report.examples import digest
from grpo.report.summary import RunSummary
from grpo.report.texts import answer_lines, ending_of, prompt_text
from grpo.storage import schema
from grpo.storage.parsing import read_lines
from grpo.storage.reading import Extent, find_samples, read_extent, read_thumbnail
from grpo.storage.schema import EvalSample, HeldOutSample, Sample, TrainingSample

CHUNK_BYTES = 1 << 18  # before compression
MAX_TEXT = 100_000  # characters of one prompt or message
MAX_IMAGE_BYTES = 6_000_000  # of thumbnails, for training and again for the held-out rows
FIRST_SHOWN = 10  # samples of the last step, when the page opens
BEFORE = -1  # in place of a step: before any training, a warm start included


@dataclass(frozen=True)
class Room:
    """What a page holds of training's samples, or of the held-out ones."""

    samples: int
    text_bytes: int  # a search reads them all
    packed_bytes: int  # a third more in the page


TRAINING_ROOM = Room(250_000, 400_000_000, 60_000_000)
HELD_OUT_ROOM = Room(50_000, 80_000_000, 8_000_000)


class _HashedAnswer(EvalSample):
    row_hash: str | None = None  # as in a HeldOutSample


HeldOutAnswer = _HashedAnswer | HeldOutSample


def spread_out(count: int) -> list[int]:
    """range(count), ordered by the golden ratio, so that any start of it is evenly spread."""
    return sorted(range(count), key=lambda index: index * 0.6180339887498949 % 1)


def _json(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "backslashreplace")  # a lone surrogate becomes its JSON escape


def _compress(content: bytes) -> bytes:
    return zlib.compress(content, 3)


class Shelf:
    """A list of JSON values."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.ends: list[int] = []  # for each chunk, the count of values up to its end
        self.count = self.text_bytes = self.packed_bytes = 0
        self._open: list[bytes] = []
        self._open_bytes = 0

    def add(self, value: object) -> int:
        """It returns the value's position."""
        self._open.append(content := _json(value))
        self.count += 1
        self.text_bytes += len(content)
        self._open_bytes += len(content)
        if self._open_bytes >= CHUNK_BYTES:
            self.close_chunk()
        return self.count - 1

    def close_chunk(self) -> None:
        if self._open:
            self.chunks.append(_compress(b"[" + b",".join(self._open) + b"]"))
            self.ends.append(self.count)
            self.packed_bytes += len(self.chunks[-1])
            self._open, self._open_bytes = [], 0


class SampleSet:
    """Training's samples, or the held-out ones. Those of one `unit` are opened together."""

    def __init__(self, run: RunSummary, room: Room) -> None:
        self.total = 0  # in the run
        self.shortened = 0  # texts that have lost their middle
        self.shelves = {"answers": Shelf(), "prompts": Shelf(), "images": Shelf()}
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self._folder, self._room = run.folder, room
        self._prompts: dict[int, int] = {}  # positions on the shelves, by digest
        self._images: dict[str, int | None] = {}
        self._last: tuple[object, int] = None, -1  # a group's samples share their prompt

    @property
    def held(self) -> int:
        return self.shelves["answers"].count

    @property
    def is_full(self) -> bool:
        texts = self.shelves["answers"], self.shelves["prompts"]
        return (
            self.held >= self._room.samples
            or sum(shelf.text_bytes for shelf in texts) >= self._room.text_bytes
            or sum(shelf.packed_bytes for shelf in texts) >= self._room.packed_bytes
        )

    def add(self, sample: Sample, **numbers: int) -> None:
        lines = [(role, self._bounded(text)) for role, text in answer_lines(sample)]
        lines += [("failed", self._bounded(sample.failure))] * bool(sample.failure)
        answer: dict[str, object] = {"lines": lines}
        if len(sample.rewards) > 1:
            answer["rewards"] = list(sample.rewards.items())
        if isinstance(sample, TrainingSample):
            answer["advantage"] = sample.advantage
        if sample.episode_images:
            answer["images"] = list(map(self._image, sample.episode_images))
        self.shelves["answers"].add(answer)
        row = {"prompt": self.prompt(sample), "reward": sample.reward, "ending": ending_of(sample)}
        for name, value in (row | numbers | {"group": sample.group}).items():
            self.columns[name].append(value)

    def prompt(self, sample: Sample) -> int:
        """Its position. Each is stored once."""
        if (question := (sample.prompt, sample.images)) != self._last[0]:
            if (key := digest(question)) not in self._prompts:
                text = self._bounded(prompt_text(sample.prompt))
                images = list(map(self._image, sample.images))
                self._prompts[key] = self.shelves["prompts"].add({"text": text, "images": images})
            self._last = question, self._prompts[key]
        return self._last[1]

    def _image(self, name: str) -> int | None:
        if name not in self._images:
            shelf = self.shelves["images"]
            source = shelf.text_bytes < MAX_IMAGE_BYTES and read_thumbnail(self._folder, name)
            self._images[name] = shelf.add(source) if source else None
        return self._images[name]

    def _bounded(self, text: str) -> str:
        if len(text) <= MAX_TEXT:
            return text
        self.shortened += 1
        half = MAX_TEXT // 2
        return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"


class Archive:
    def __init__(self, run: RunSummary, groups: Sequence[Extent]) -> None:
        self.training, self.held_out = SampleSet(run, TRAINING_ROOM), SampleSet(run, HELD_OUT_ROOM)
        self.trail_of_row: dict[int, int] = {}  # for the rows of eval_samples.jsonl
        self._run = run
        self._add_training(groups)
        self._add_held_out()

    def elements(self) -> Iterator[bytes]:
        """As HTML, with what the page shows first at the start. Base64 cannot end an element."""
        index: dict[str, Any] = {"forks": [fork.step for fork in self._run.forks]}
        chunks = []
        for name, samples in (("training", self.training), ("heldOut", self.held_out)):
            for kind, shelf in samples.shelves.items():
                shelf.close_chunk()
                chunks += [(n, f"{name}-{kind}-{n}", chunk) for n, chunk in enumerate(shelf.chunks)]
            ends = {kind: shelf.ends for kind, shelf in samples.shelves.items()}
            index[name] = {"count": samples.held, "ends": ends, **samples.columns}
        yield _element("index", _compress(_json(index)))
        for _, name, chunk in sorted(chunks):
            yield _element(name, chunk)

    def _add_training(self, groups: Sequence[Extent]) -> None:
        path = self._run.folder / schema.SAMPLES
        self.training.total = sum(group.lines for group in groups)
        last = [index for index, group in enumerate(groups) if group.step == groups[-1].step]
        opening = last[: math.ceil(FIRST_SHOWN / groups[-1].lines)] if groups else []
        for index in dict.fromkeys(opening + spread_out(len(groups))):
            if self.training.is_full:
                break
            for sample in read_extent(path, groups[index], TrainingSample):
                self.training.add(sample, step=sample.step, unit=index)

    def _add_held_out(self) -> None:
        """A unit is a trail: the answers to one row, whose number may be another in a branch."""
        path, samples = self._run.folder / schema.EVAL_HISTORY, self.held_out
        rows: dict[int, list[tuple[int, Extent]]] = defaultdict(list)
        curve, last = 0, None  # a new curve starts whenever step 0 is logged again
        for line in find_samples(path):
            curve += bool(last and not line.step and (last.step or line.group <= last.group))
            rows[line.group].append((curve, last := line))
        logged = {line.step for lines in rows.values() for at, line in lines if at == curve}
        ends = self._ends(logged)
        samples.total = sum(map(len, rows.values())) + sum(map(len, ends.values()))
        numbers, trails = sorted({*rows, *ends}), dict[object, int]()
        owners: dict[object, int] = {}  # the first row that had a hash in one evaluation
        for row in (numbers[index] for index in spread_out(len(numbers))):
            if samples.is_full:
                break
            answers: list[tuple[int, int, HeldOutAnswer]] = [
                (at, line.step, sample)
                for at, line in rows[row]
                for sample in read_extent(path, line, _HashedAnswer)
            ]
            for at, step, sample in answers + [(curve, *end) for end in ends[row]]:
                name = sample.row_hash
                # An environment's tasks may have equal rows, and then only the number tells.
                is_named = name and owners.setdefault((name, at, step), row) == row
                key = name if is_named else (name, row, samples.prompt(sample))
                trail = trails.setdefault(key, len(trails))
                samples.add(sample, step=step, curve=at, unit=trail)
                self.trail_of_row[row] = trail

    def _ends(self, logged: set[int]) -> dict[int, list[tuple[int, HeldOutAnswer]]]:
        """By row: (step, answer) from before and after training, where the history lacks it."""
        run = self._run
        ends: dict[int, list[tuple[int, HeldOutAnswer]]] = defaultdict(list)
        steps = {"before": BEFORE, "after": run.last_step}
        if 0 in logged and not (run.folder / schema.WARM_START).exists():
            del steps["before"]
        if run.last_step in logged:
            del steps["after"]
        for sample in read_lines(run.folder / schema.EVAL_SAMPLES, HeldOutSample) if steps else ():
            if sample.when in steps:
                ends[sample.group].append((steps[sample.when], sample))
        return ends


def _element(name: str, content: bytes) -> bytes:
    """Chromium reads this about three times as fast as the same text in a script element."""
    return b'<div hidden id="%s">%s</div>\n' % (name.encode(), base64.b64encode(content))
