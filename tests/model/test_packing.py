from hypothesis import given
from hypothesis import strategies as st

from grpo.model.packing import build_tree, split_by_nodes
from grpo.model.plain import split_by_area

sequence_lists = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=10
)


def prefixes(sequences):
    return {sequence[: n + 1] for sequence in sequences for n in range(len(sequence))}


@given(sequence_lists)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_ancestors(sequences):
    tree = build_tree(sequences)
    assert len(tree.tokens) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tuple(tree.tokens[path]) == sequence
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert [j for j in range(node + 1) if node < tree.ends[j]] == list(path[: depth + 1])


@given(sequence_lists, st.integers(1, 30))
def test_passes_cover_each_sequence_once_within_the_budget(sequences, budget):
    def area(part):
        return len(part) * max(map(len, part))

    for split, size in [(split_by_nodes, lambda part: len(prefixes(part))), (split_by_area, area)]:
        parts = split(sequences, budget)
        assert sorted(i for part in parts for i in part) == list(range(len(sequences)))
        for part in parts:
            allowed = max(budget, 1.5 * len(sequences[part[0]]))
            assert size([sequences[i] for i in part]) <= allowed
        assert len(parts) == 1 or size(sequences) > budget


def test_a_prompt_longer_than_the_budget_is_still_shared():
    sequences = [(0,) * 100 + (answer,) * 10 for answer in range(1, 9)]
    assert split_by_nodes(sequences, budget=50) == [[0, 1, 2, 3, 4, 5], [6, 7]]
