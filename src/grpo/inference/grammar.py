"""Follows a reply through its grammar with llguidance, which says what tokens may come next."""

import zlib
from functools import lru_cache
from typing import Any

from grpo.errors import BadRequest, UserError

_packed = lru_cache(1024)(zlib.compress)  # most masks recur, and turns then share them


class Matcher:
    """`masks` has one for each token so far and, until the reply ends, one for the next."""

    def __init__(self, grammar: str, tokenizer: Any) -> None:
        self._matcher = compiled(grammar, tokenizer).deep_copy()
        self.masks = [_packed(self._matcher.compute_bitmask())]

    def advance(self, token: int) -> bool:
        """Whether it can go on, which it cannot once the grammar has proved too costly."""
        if not (self._matcher.consume_token(token) or self._allows(token)):
            raise UserError(
                f"The engine drew token {token}, which the reply's grammar forbids. Start vLLM "
                "with --structured-outputs-config.backend guidance, and no --reasoning-parser."
            )
        self.masks.append(_packed(self._matcher.compute_bitmask()))
        return not self._matcher.is_error()

    def _allows(self, token: int) -> bool:
        return bool(int.from_bytes(zlib.decompress(self.masks[-1]), "little") >> token & 1)


@lru_cache(64)
def compiled(grammar: str, tokenizer: Any) -> Any:
    """It raises BadRequest if it cannot be enforced."""
    vocabulary = _vocabulary(tokenizer)
    from llguidance import LLMatcher

    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():
        first, *others = matcher.get_error().strip().splitlines()
        if first.endswith("regex parse error:"):  # the pattern follows, and then the cause
            reasons = [line for line in others if line.startswith("error: ")]
            first = ", ".join([f"the pattern {others[0].strip():.100}", *reasons[:1]])
        cause = first.rpartition("JSON schema: ")[2].partition(". Enable ")[0]
        raise BadRequest(f"The JSON schema cannot be enforced: {cause:.300}. Simplify it there.")
    return matcher


@lru_cache(1)
def _vocabulary(tokenizer: Any) -> Any:
    try:
        from llguidance.hf import from_tokenizer
    except ImportError:
        raise BadRequest(
            'A forced tool_choice or a JSON schema needs llguidance. Install ".[agents]".'
        ) from None
    try:
        return from_tokenizer(tokenizer)
    except ValueError as error:
        raise BadRequest(
            f"llguidance cannot read this model's tokenizer ({error!s:.200}). Leave out the JSON "
            "schema and the forced tool_choice."
        ) from None
