import numpy as np
import pytest

from grpo.evaluation.comparison import compare, paired_interval
from tiny import BOS, EOS, episode, group


def groups(rewards, prompts=None):
    prompts = prompts or range(len(rewards))
    return [group([r], prompt=str(p)) for r, p in zip(rewards, prompts, strict=True)]


@pytest.mark.parametrize("rows", [8, 30, 160])
@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.02), (0.3, 0.3), (0.1, 0), (0.7, 0.05)])
def test_the_interval_covers_the_true_change_and_is_not_idly_wide(rows, gain, loss):
    changes = np.random.default_rng(0).choice(
        [1, -1, 0], (1000, rows), p=[gain, loss, 1 - gain - loss]
    )
    low, high = np.array([paired_interval(change < 0, change > 0) for change in changes]).T
    assert np.mean((low <= gain - loss) & (gain - loss <= high)) > 0.92
    assert np.mean(high - low) < 4 * changes.std() / np.sqrt(rows) + 7 / rows


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([0] * 20, [1] * 20, "better"),
        ([1] * 20, [0] * 20, "worse"),
        ([0] * 4, [1] * 4, "no clear change"),
        ([0] * 100, [1] * 10 + [None] * 90, "no clear change"),
        ([0] * 20, [0] * 20, "no clear change"),
    ],
)
def test_verdicts(before, after, verdict):
    assert compare(groups(before), groups(after)).verdict == verdict


def test_repeating_a_prompt_adds_no_evidence():
    repeated = compare(groups([0] * 40, "ab" * 20), groups([1] * 40, "ab" * 20))
    assert repeated.interval == paired_interval([0, 0], [1, 1])


def test_a_row_counts_only_if_it_was_scored_both_times():
    comparison = compare(groups([0, None, 5, 1]), groups([1, 9, None, 1]))
    assert (comparison.before, comparison.after, comparison.rows) == (0.5, 1, 2)
    assert comparison.rows_scored_once == 2


def test_a_worked_interval():
    # With the two made-up pairs: 11 changes, mean 4/11, std 0.6742, and t is 2.228 at 10 degrees.
    assert paired_interval([0] * 9, [1] * 4 + [0] * 5) == pytest.approx((-0.089, 0.817), abs=1e-3)


def test_a_gain_is_split_into_less_truncation_and_the_rest():
    def rows(rewards, truncated):
        endings = [[episode([BOS], [5 if cut else EOS])] for cut in truncated]
        return [
            group([r], e, str(i)) for i, (r, e) in enumerate(zip(rewards, endings, strict=True))
        ]

    change = compare(rows([0, 0, 1, 0, 0], [1, 1, 0, 0, 1]), rows([1, 1, 0, 1, 0], [0, 0, 1, 0, 1]))
    assert change.after - change.before == pytest.approx(0.4)
    assert change.change_from_cut_offs == pytest.approx(0.2)
    assert (change.same_ending.rows, change.same_ending.before, change.same_ending.after) == (
        2,
        0,
        0.5,
    )
    assert compare(rows([0], [1]), rows([1], [0])).same_ending is None


def test_rounding_is_no_gain():
    assert compare(groups([0.3] * 50), groups([0.1 + 0.2] * 50)).verdict == "no clear change"
