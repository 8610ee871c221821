from hypothesis import given
from hypothesis import strategies as st

from grpo.ops.attention import build_tree, count_nodes, split_by_nodes
from grpo.records import Episode
from grpo.trainer.logprobs import TreeLogprobs
from grpo.trainer.padded import PaddedLogprobs
from tiny import tiny_policy, turn

POLICY = tiny_policy()
sequences = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


def prefixes(sequences):
    return {sequence[: n + 1] for sequence in sequences for n in range(len(sequence))}


@given(st.lists(sequences, min_size=1, max_size=10))
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_ancestors(sequences):
    tree = build_tree(sequences)
    assert len(tree.tokens) == count_nodes(sequences) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[path]) == sequence
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert [j for j in range(node + 1) if node < tree.ends[j]] == list(path[: depth + 1])


@given(st.lists(st.lists(sequences, min_size=1, max_size=3), min_size=1), st.integers(1, 40))
def test_micro_batches_hold_each_episode_once_and_whole_within_the_budget(turn_lists, budget):
    episodes = [Episode(tuple(turn(ids, [5]) for ids in turns)) for turns in turn_lists]

    def nodes(part):
        return len(prefixes([ids for i in part for ids in turn_lists[i]]))

    def area(part):
        rows = [ids for i in part for ids in turn_lists[i]]
        return len(rows) * max(map(len, rows))

    tree, padded = TreeLogprobs(POLICY), PaddedLogprobs(POLICY)
    tree.token_budget = padded.token_budget = budget
    padded.row_tokens = float  # attention's tables are not counted here
    for logprobs, size, slack in [(tree, nodes, 1.5), (padded, area, 1)]:
        parts = logprobs.split(episodes)
        assert sorted(i for part in parts for i in part) == list(range(len(episodes)))
        assert all(size(part) <= max(budget, slack * size(part[:1])) for part in parts)
        if all(len(turns) == 1 for turns in turn_lists):
            assert len(parts) == 1 or size(range(len(episodes))) > budget


def test_a_prompt_longer_than_the_budget_is_still_shared():
    episodes = [[(0,) * 100 + (answer,) * 10] for answer in range(1, 9)]
    assert split_by_nodes(episodes, budget=50) == [[0, 1, 2, 3, 4, 5], [6, 7]]


def test_passes_are_even_and_no_more_than_the_budget_needs():
    episodes = [[(answer,) * 10] for answer in range(12)]
    assert list(map(len, split_by_nodes(episodes, budget=100))) == [6, 6]
