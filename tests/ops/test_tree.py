from hypothesis import given
from hypothesis import strategies as st

from grpo.ops.fast import FastScorer
from grpo.ops.plain import PlainScorer
from grpo.ops.tree import build_tree, count_nodes, split_by_nodes
from grpo.records import Episode
from tiny import turn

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

    for scorer, size, slack in [
        (FastScorer(budget), nodes, 1.5),
        (PlainScorer(budget, float), area, 1),
    ]:
        parts = scorer.split(episodes)
        assert sorted(i for part in parts for i in part) == list(range(len(episodes)))
        assert all(size(part) <= max(budget, slack * size(part[:1])) for part in parts)
        if all(len(turns) == 1 for turns in turn_lists):
            assert len(parts) == 1 or size(range(len(episodes))) > budget


def test_a_prompt_longer_than_the_budget_is_still_shared():
    episodes = [[(0,) * 100 + (answer,) * 10] for answer in range(1, 9)]
    assert split_by_nodes(episodes, budget=50) == [[0, 1, 2, 3, 4, 5], [6, 7]]
