"""The model card of an exported run. It names no folder, since a card gets published."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo.storage.reading import read_history, read_result
from grpo.storage.schema import NoVerdict

SHOWN = (
    *("method", "beta", "lr", "lora_rank", "base_precision", "prompts_per_step", "group_size"),
    *("subset_size", "max_new_tokens", "temperature", "seed", "chat", "system_prompt", "stop"),
    "warm_start_column",
)


def model_card(run: Path, settings: Mapping[str, Any], best: bool) -> str:
    base = str(settings.get("model", ""))
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base)
    header = ["library_name: transformers", "tags: [grpo]"]
    header += [f"base_model: {json.dumps(base)}"] if on_hub else []
    rewards = [
        re.sub(r"^.*[/\\](?=.*\.py:)|^model:.*[/\\]", "", r) for r in settings.get("reward", [])
    ]
    shown = {"reward": rewards} | {key: settings[key] for key in SHOWN if key in settings}
    shown |= {key: value for key, value in settings.items() if "." in key}  # the tables
    lines = [
        *("---", *header, "---", ""),
        f"# {base if on_hub else 'A language model'}, trained with GRPO",
        "",
        f"It was trained for {len(read_history(run))} steps. {_result(run, best)}",
        "",
        # An indented block, in which no text of the user's can become markup.
        *(f"    {key} = {json.dumps(value, default=str)}" for key, value in shown.items()),
        "",
        "The starting model's licence applies.",
    ]
    return "\n".join(lines) + "\n"


def with_licence(card: str, first: str) -> str:
    """The Hub reads a licence from a card's header, and `first` is the starting model's."""
    header = re.match(r"---\n(.*?)\n---", first, re.DOTALL)
    lines = re.findall(r"^licen[sc]e\w*: *[^\s>|].*\n", f"{header[1]}\n" if header else "", re.M)
    return card.replace("---\n", "".join(["---\n", *lines]), 1)


def _result(run: Path, best: bool) -> str:
    if (result := read_result(run)) is None:
        return "The run was stopped before its verdict."
    if isinstance(result, NoVerdict):
        return "Its rewards only compare answers with each other, so it has no verdict."
    chosen = result.best if best else None
    opening = f"This is the model of step {chosen.step}, which evaluated best. " if chosen else ""
    if (found := chosen.judged if chosen else result) is None:
        return opening
    (low, high), warm = found.interval, result.warm_start
    notes = [f" A supervised warm start alone gave a change of {warm.change:+.3f}."] if warm else []
    if result.judge:
        notes.append(" A judge scored each answer against the starting model's, which has 0.5.")
    return (
        f"{opening}Its mean reward on {found.rows} held-out rows went from {found.before:.3f} to "
        f"{found.after:.3f} (95% interval of the change: {low:+.3f} to {high:+.3f}): "
        f"{found.verdict}. That was measured before the weights were rounded for export."
    ) + "".join(notes)
