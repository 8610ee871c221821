"""Write the logs of a run. On a resume they are first rewound, and repaired if need be."""

import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from grpo.data import fingerprint
from grpo.data.images import thumbnail
from grpo.records import Episode, Group, Metrics, episodes_of
from grpo.storage import schema
from grpo.storage.files import PARTIAL, crc32, sync, whole_file, write_error, write_whole, writing
from grpo.storage.parsing import intact_lines
from grpo.storage.schema import Comparison, EvalStep, NoVerdict, Progress


class LogWriter:
    def __init__(self, folder: Path, progress: Progress) -> None:
        """Removes what was logged after the checkpoint with `progress`."""
        self.folder, self._lengths, self._checksums = folder, dict[str, int](), dict[str, int]()
        self.repaired: list[str] = []  # the logs that have lost lines to damage
        for name in (schema.RESULT, schema.REPORT):  # they would speak of an earlier end
            (folder / name).unlink(missing_ok=True)
        for leftover in folder.glob(f".report-*{PARTIAL}"):
            leftover.unlink()
        for name in schema.GROWING:
            with writing(folder / name):
                self._rewind(name, progress)

    def flush(self, progress: Progress) -> None:
        """Put all that was logged safely on the disk, and note it in `progress`."""
        for name in self._lengths:
            with writing(self.folder / name):
                sync(self.folder / name)
        progress.log_bytes = dict(sorted(self._lengths.items()))
        progress.log_checksums = dict(sorted(self._checksums.items()))

    def write_step(
        self, metrics: Metrics, groups: Sequence[Group], advantages: Sequence[Sequence[float]]
    ) -> None:
        """`advantages` are those of the episodes that were trained on."""
        values = chain.from_iterable(advantages)
        known = [{index: next(values) for index in group.trained_indices} for group in groups]
        each = [
            own.get(i) for g, own in zip(groups, known, strict=True) for i in range(len(g.episodes))
        ]
        samples = zip(_samples(groups, step=metrics["step"]), each, strict=True)
        lines = [sample | {"advantage": a} for sample, a in samples]
        for line, episode in zip(lines, episodes_of(groups), strict=True):
            if min(episode.versions, default=math.inf) + 1 < (metrics["step"] or 0):
                line["versions"] = [[v, len(list(run))] for v, run in groupby(episode.versions)]
        self._write_thumbnails(groups)
        self._append(schema.SAMPLES, lines)
        self._append(schema.METRICS, [metrics])

    def write_warning(self, step: int, message: str) -> None:
        self._append(schema.WARNINGS, [{"step": step, "message": message}])

    def write_eval_step(self, step: int, change: Comparison) -> None:
        line = EvalStep(
            step=step,
            reward=change.after,
            truncated_fraction=change.truncated_after,
            change=change.change if step else None,
            interval=change.interval if step else None,
            verdict=change.verdict if step else None,
        )
        self._append(schema.EVAL_STEPS, [line.model_dump()])

    def write_eval_answers(self, step: int, answers: Sequence[Group]) -> None:
        self._write_thumbnails(answers)
        self._append(schema.EVAL_HISTORY, held_out_samples(answers, step=step))

    def write_held_out(self, before: Sequence[Group], after: Sequence[Group] = ()) -> None:
        samples = held_out_samples(before, when="before") + held_out_samples(after, when="after")
        self._write_thumbnails([*before, *after])
        write_whole(self.folder / schema.EVAL_SAMPLES, json_lines(samples))

    def write_result(self, result: Comparison | NoVerdict) -> None:
        write_whole(self.folder / schema.RESULT, json_lines([result.model_dump()]))

    def write_warm_start(self, lines: Sequence[Metrics], prompts: schema.Prompts) -> None:
        write_whole(self.folder / schema.WARM_PROMPTS, prompts.model_dump_json())
        write_whole(self.folder / schema.WARM_START, json_lines(lines))

    def _write_thumbnails(self, groups: Sequence[Group]) -> None:
        """Small copies of the images, so that a report needs only the run."""
        seen = [group.row.images for group in groups] + [e.images for e in episodes_of(groups)]
        for image in chain(*seen):
            if not (path := self.folder / schema.THUMBNAILS / f"{image.digest}.jpg").exists():
                content = thumbnail(image)
                with writing(path):
                    path.parent.mkdir(exist_ok=True)
                    with whole_file(path) as file:
                        file.write(content)

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        text, path = json_lines(records).encode(), self.folder / name
        try:
            with path.open("ab") as file:
                file.write(text)
                length = file.tell()
        except OSError as error:
            raise write_error(path, error) from None
        self._lengths[name] = length
        self._checksums[name] = zlib.crc32(text, self._checksums.get(name, 0))

    def _rewind(self, name: str, progress: Progress) -> None:
        path, length = self.folder / name, progress.log_bytes.get(name, 0)
        if not length:
            path.unlink(missing_ok=True)
            return
        path.touch()
        expected = progress.log_checksums.get(name)
        if path.stat().st_size >= length and crc32(path, length) == expected:
            os.truncate(path, length)
        else:
            with whole_file(path) as file:
                file.writelines(intact_lines(path, progress))
            self.repaired.append(name)
        self._lengths[name], self._checksums[name] = path.stat().st_size, crc32(path)


def held_out_samples(groups: Sequence[Group], **labels: object) -> list[dict[str, Any]]:
    """With the hashes by which `grpo compare` knows equal rows and equal answers."""
    hashes = [
        {"row_hash": row, "ids_hash": f"{zlib.crc32(str(episode.sampled_ids).encode()):08x}"}
        for group in groups
        for row in [fingerprint([group.row])[:32]]
        for episode in group.episodes
    ]
    return [line | more for line, more in zip(_samples(groups, **labels), hashes, strict=True)]


def _samples(groups: Sequence[Group], **labels: object) -> list[dict[str, Any]]:
    """A `Sample` for each episode, as it is stored. Each starts with the `labels`."""
    return [
        {
            **labels,
            "group": index,
            "prompt": group.row.prompt,
            **({"images": [i.digest for i in group.row.images]} if group.row.images else {}),
            "completion": episode.completion,
            **({"messages": _plain(episode.messages)} if episode.messages else {}),
            "reward": episode.reward,
            **{f"reward/{name}": reward for name, reward in episode.named_rewards.items()},
            "truncated": episode.truncated,
            **_conversation_fields(episode),
            **({"failure": episode.failure} if episode.failure else {}),
            **{f"logged/{name}": _plain(value) for name, value in episode.logged.items()},
        }
        for index, group in enumerate(groups)
        for episode in group.episodes
    ]


def _conversation_fields(episode: Episode) -> dict[str, Any]:
    if (conversation := episode.conversation) is None:
        return {}
    return {
        "opening": conversation.opening,
        "turns": len(episode.turns),
        "ending": conversation.ending,
        "tool_calls": conversation.tool_calls,
        "tool_errors": conversation.tool_errors,
        "malformed_calls": conversation.malformed_calls,
        **({"episode_images": [i.digest for i in episode.images]} if episode.images else {}),
    }


def _plain(value: Any) -> Any:
    """JSON has no arrays of other libraries, and no NaN."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)
