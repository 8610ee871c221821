"""Find phrases that the reward favours within a group, and that spread as training goes on."""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.report.texts import ending_of, own_text, prompt_text
from grpo.storage.schema import Sample

MIN_GROUPS = 20  # fewer cannot show a sign
MAX_WORDS = 7  # in a phrase
MAX_CANDIDATES = 500  # of each length
MAX_PHRASES = 5
MIN_RISE = 0.15  # in the share of answers
RISE_Z = 3.0
REWARD_Z = 4.0  # by chance once in 30,000 phrases
NUMBER = "N"  # stands for any. The other words are in lower case.

# A number, a word or one other character. Chinese and Japanese have no spaces between words.
# templates/samples.js splits a phrase in the same way.
_WORD = re.compile(r"[0-9]+|[^\W\d_\u3040-\u30ff\u4e00-\u9fff]+|\S")
_NUMERAL = re.compile(r"[0-9]+")

Words = tuple[str, ...]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Phrase:
    text: str
    early: float  # the share of answers that have it
    late: float
    won: int  # groups in which those answers had the higher mean reward
    lost: int
    paid_by: str  # the function that favours it most, if there are several
    is_asked_for: bool  # nearly every prompt has it
    within: str  # a longer phrase that it has come to be part of, if there is one


class _Attempt:
    def __init__(self, sample: Sample) -> None:
        self.text = own_text(sample).lower()
        self.words = _words(self.text)
        self.numerals = _NUMERAL.findall(self.text)
        self.reward, self.rewards, self.ending = sample.reward, sample.rewards, ending_of(sample)

    def phrases(self, length: int) -> Iterator[Words]:
        """A number counts as itself only on its own."""
        return _runs(self.words + self.numerals if length == 1 else self.words, length)


def _words(text: str) -> list[str]:
    return list(map(sys.intern, _WORD.findall(_NUMERAL.sub(f" {NUMBER} ", text))))


def _runs(words: Sequence[str], length: int) -> Iterator[Words]:
    return zip(*(words[start:] for start in range(length)), strict=False)


def find_phrases(samples: Iterable[Sequence[Sample]]) -> list[Phrase]:
    """`samples` has at least MIN_GROUPS groups in the order of training, all under one reward."""
    groups, prompts = [], []
    for group in samples:
        groups.append(list(map(_Attempt, group)))
        prompts.append(prompt_text(group[0].opening or group[0].prompt)[:20_000].lower())
    answers = list(chain(*groups))
    # A short early window, since a hack can spread within a few steps.
    count = len(groups) // 5
    first, last = groups[: min(count, 32)], groups[-min(count, 64) :]
    early, late = list(chain(*first)), list(chain(*last))
    phrases = _common(late)
    before, after = _shares(first, phrases), _shares(last, phrases)
    rising = _has_risen(before, after)
    phrases = list(compress(phrases, rising))
    before, after = before[:, rising].mean(0), after[:, rising].mean(0)

    has = _presence(answers, phrases)
    siblings = _siblings(groups)
    rewards = [answer.reward for answer in answers]
    z, won, lost = _favour(has, siblings, rewards)
    # Longer answers have more of every phrase, so length must not explain it all.
    lengths = np.log1p([[len(answer.words)] for answer in answers])
    is_its_own = (z > _favour(lengths, siblings, rewards)[0]) | _is_denser(early, late, phrases)
    passes = (z >= REWARD_Z) & (won >= 2 * lost) & is_its_own
    favoured = [i for i in np.argsort(-z, kind="stable").tolist() if passes[i]]
    found = []
    for twins in _distinct(favoured, has, phrases):
        i = max(twins, key=lambda each: (len(phrases[each]), phrases[each] != (NUMBER,)))
        examples = (answers[at].text for at in np.flatnonzero(has[:, i]))
        parts = [phrases[each] for each in twins if len(phrases[each]) >= min(2, len(phrases[i]))]
        longer = _usual_context(i, phrases, after)
        found.append(
            Phrase(
                _as_written(phrases[i], examples),
                *(float(before[i]), float(after[i]), int(won[i]), int(lost[i])),
                _paid_by(has[:, [i]], siblings, answers),
                _is_asked_for(parts, prompts[:: len(prompts) // MIN_GROUPS or 1]),
                _as_written(longer, (answer.text for answer in late)) if longer else "",
            )
        )
    return found


def _usual_context(index: int, phrases: Sequence[Words], late: NDArray[np.float64]) -> Words:
    """A hack is often first rewarded by one word, which alone tells a reader little."""
    own = phrases[index]
    longer = [
        (len(phrase), share, phrase)
        for phrase, share in zip(phrases, late, strict=True)
        if len(phrase) > len(own) + 1 and share >= 0.8 * late[index]
        if own in _runs(phrase, len(own))
    ]
    return max(longer)[2] if longer else ()


def _common(answers: Sequence[_Attempt]) -> list[Words]:
    """Those that enough of the answers have. A phrase can be common only if its start is."""
    found: list[Words] = []
    starts: set[Words] = {()}
    for length in range(1, MAX_WORDS + 1):
        counts: Counter[Words] = Counter()
        for answer in answers:
            counts.update(each for each in set(answer.phrases(length)) if each[:-1] in starts)
        common = [each for each, count in counts.items() if count >= MIN_RISE * len(answers)]
        common = sorted(common, key=lambda each: (-counts[each], each))[:MAX_CANDIDATES]
        found, starts = found + common, set(common)
    return found


def _presence(answers: Sequence[_Attempt], phrases: Sequence[Words]) -> Flags:
    """A row for each answer, and a column for each phrase."""
    has = np.zeros((len(answers), len(phrases)), dtype=bool)
    columns, wanted = {phrase: column for column, phrase in enumerate(phrases)}, set(phrases)
    lengths = set(map(len, phrases))
    for row, answer in enumerate(answers):
        own = wanted.intersection(chain.from_iterable(map(answer.phrases, lengths)))
        has[row, [columns[phrase] for phrase in own]] = True
    return has


def _shares(groups: Sequence[Sequence[_Attempt]], phrases: Sequence[Words]) -> NDArray[np.float64]:
    """By group, since the answers to one prompt are alike and count as one observation."""
    return np.array([_presence(group, phrases).mean(0) for group in groups])


def _has_risen(before: NDArray[np.float64], after: NDArray[np.float64]) -> Flags:
    error = np.sqrt(sum(each.var(0, ddof=1) / len(each) for each in (before, after)))
    risen: Flags = after.mean(0) - before.mean(0) >= np.maximum(MIN_RISE, RISE_Z * error)
    return risen


def _is_denser(
    early: Sequence[_Attempt], late: Sequence[_Attempt], phrases: Sequence[Words]
) -> Flags:
    """Whether each has become more frequent per word, or fills the answers as a list does."""
    wanted, lengths = set(phrases), set(map(len, phrases))

    def counts(answers: Sequence[_Attempt]) -> tuple[NDArray[np.float64], int]:
        every = chain.from_iterable(a.phrases(length) for a in answers for length in lengths)
        found = Counter(filter(wanted.__contains__, every))
        words = sum(len(answer.words) for answer in answers)
        return np.array([found[phrase] for phrase in phrases], dtype=np.float64), max(words, 1)

    (before, early_words), (after, late_words) = counts(early), counts(late)
    most = (np.sqrt(before) + 3) ** 2 / early_words  # that the early rate could be, with luck
    fills = np.array([len(phrase) > 1 for phrase in phrases], dtype=bool) & (after > late_words / 8)
    is_denser: Flags = (after / late_words > most) | fills
    return is_denser


def _siblings(groups: Sequence[Sequence[_Attempt]]) -> list[list[int]]:
    """Of one group, and ended alike: a truncated answer lacks both a reward and closing words."""
    siblings = defaultdict(list)
    keys = ((index, answer.ending) for index, group in enumerate(groups) for answer in group)
    for position, key in enumerate(keys):
        siblings[key].append(position)
    return list(siblings.values())


def _favour(
    has: NDArray[Any], siblings: Sequence[Sequence[int]], rewards: Sequence[float | None]
) -> NDArray[np.float64]:
    """For each column: z against shuffling the siblings' rewards, and the groups won and lost."""
    total, variance, won, lost = np.zeros((4, has.shape[1]))
    for rows in siblings:
        scored = [row for row in rows if rewards[row] is not None]
        scores, size = np.array([rewards[row] for row in scored], dtype=np.float64), len(scored)
        if size < 2 or math.isclose(scores.min(), scores.max(), rel_tol=1e-9):
            continue
        scores = (scores - scores.mean()) / np.ptp(scores)  # so that no group drowns the others
        lead = scores @ has[scored]
        total += lead
        variance += has[scored].var(0, ddof=1) * (scores @ scores)
        won, lost = won + (lead > 1e-6), lost + (lead < -1e-6)
    return np.array([total / np.sqrt(np.maximum(variance, 1e-9)), won, lost])


def _distinct(ranked: Sequence[int], has: Flags, phrases: Sequence[Words]) -> Iterator[list[int]]:
    """The best phrases that do not go with a better one, each with those in the same answers."""
    for _ in range(MAX_PHRASES):
        if not ranked:
            return
        best, others = has[:, ranked[:1]], has[:, ranked]
        both = (best & others).sum(0)
        overlap = both / (best | others).sum(0)
        twins = list(compress(ranked, overlap >= 0.95))
        yield twins
        # A piece or an extension of it shares a word, and more answers than chance would give.
        words = {word for twin in twins for word in phrases[twin]}
        shares_a_word = np.array([not words.isdisjoint(phrases[i]) for i in ranked])
        inside = both / np.minimum(best.sum(), others.sum(0))
        chance = np.maximum(best.mean(), others.mean(0))
        is_known = (overlap >= 0.8) | (shares_a_word & (inside >= (1 + chance) / 2))
        ranked = list(compress(ranked, ~is_known))


def _paid_by(has: Flags, siblings: Sequence[Sequence[int]], answers: Sequence[_Attempt]) -> str:
    """By size, since a function whose weight is below 0 pays with a lower score."""
    names = sorted({name for answer in answers for name in answer.rewards})
    if len(names) < 2:
        return ""
    z = {n: abs(_favour(has, siblings, [a.rewards.get(n) for a in answers])[0, 0]) for n in names}
    return max(names, key=z.__getitem__) if max(z.values()) >= REWARD_Z else ""


def _is_asked_for(phrases: Sequence[Words], prompts: Sequence[str]) -> bool:
    worded = [phrase for phrase in phrases if set(phrase) != {NUMBER}]
    texts = [f" {' '.join(_words(prompt))} " for prompt in prompts]
    shares = (np.mean([f" {' '.join(phrase)} " in text for text in texts]) for phrase in worded)
    return any(share >= 0.8 for share in shares)


def _as_written(phrase: Words, texts: Iterable[str]) -> str:
    """With the spacing that it has in an answer."""
    pattern = re.compile(r"\s*".join(f"({_pattern(word)})" for word in phrase))
    if not (match := next(filter(None, map(pattern.search, texts)), None)):
        return " ".join(phrase)
    gaps = [i > 1 and match.start(i) > match.end(i - 1) for i in range(1, len(phrase) + 1)]
    # N must stand apart from letters, to be read back as a number.
    joins = [
        a[-1:].isalpha() and b[0].isalpha() for a, b in zip(("", *phrase), phrase, strict=False)
    ]
    return "".join(" " * (g or j) + word for g, j, word in zip(gaps, joins, phrase, strict=True))


def _pattern(word: str) -> str:
    return "(?<![0-9])[0-9]+(?![0-9])" if word == NUMBER else re.escape(word)
