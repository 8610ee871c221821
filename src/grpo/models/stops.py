"""Where an answer ends: at an end token, or at a stop string in its text."""

from collections import deque
from collections.abc import Collection, Sequence
from functools import cache

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grpo.errors import UserError

MAX_STOP_LENGTH = 1000
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
_CHARACTER_BYTES = 4


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Chat models often end a turn with a token that only one of these two lists."""
    ids = {*_listed(tokenizer.eos_token_id), *_listed(model.generation_config.eos_token_id)}
    return tuple(sorted(ids))


def split_stops(
    stop: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> tuple[set[int], tuple[str, ...]]:
    """(end tokens, stop strings). A special token in `stop` counts as an end token."""
    special = special_tokens(tokenizer)
    strings = tuple(string for string in stop if string not in special)
    if strings:
        StopStrings(strings, tokenizer)  # it refuses those that could never match
    return {special[string] for string in stop if string in special}, strings


def add_end_tokens(model: PreTrainedModel, ids: Collection[int]) -> None:
    """List them in the generation config, so that the saved model ends its answers there too."""
    listed = _listed(model.generation_config.eos_token_id)
    if new := sorted(set(ids) - set(listed)):
        model.generation_config.eos_token_id = [*listed, *new]


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The ids of the tokens that are marked as special, by their spelling."""
    added = tokenizer.added_tokens_decoder
    return {token.content: id_ for id_, token in added.items() if token.special}


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


class StopStrings:
    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> None:
        self._strings, self._tokenizer = tuple(strings), tokenizer
        special = special_tokens(tokenizer)
        for string in strings:
            if not 0 < len(string) <= MAX_STOP_LENGTH or _BROKEN in string:
                raise UserError(
                    f"A stop string must be 1 to {MAX_STOP_LENGTH} whole characters, "
                    f"which {string!r:.60} is not. Change --stop."
                )
            if held := next((token for token in special if token in string), None):
                raise UserError(
                    f"The stop string {string!r:.60} holds a special token. The search skips "
                    f"those, so it would never match. Give --stop {held!r} by itself."
                )
        # A token gives a byte or more. The rest is for the window's start, which decodes unlike
        # the same tokens within a text.
        self.window = max(len(s.encode(errors="replace")) for s in strings) + 2 * _CHARACTER_BYTES
        # Twice, since some tokenizers drop a space at the start.
        self.has_text = cache(lambda token: bool(self.decode([token, token])))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def found_in(self, text: str) -> bool:
        return any(string in text for string in self._strings)


class StopWatcher:
    """Follows one answer. For each token it decodes only the last few."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._tokens: list[int] = []
        self._recent: deque[int] = deque(maxlen=stops.window)

    def completes(self, token: int) -> bool:
        """Add the next token, and say whether the text now holds a stop string."""
        stops = self._stops
        self._tokens.append(token)
        if not stops.has_text(token):
            return False
        self._recent.append(token)
        for start in range(_CHARACTER_BYTES):
            text = stops.decode(list(self._recent)[start:])
            if stops.found_in(text):  # the whole text has the last word
                return stops.found_in(stops.decode(self._tokens))
            # With byte fallback, a start inside a character spoils all the bytes that follow it.
            if not text.startswith(_BROKEN):
                break
        return False
