"""How work is divided, and launches that cannot work."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import USUAL, invoke
from grpo.utils.distributed import World

sizes = st.integers(1, 9)


@given(st.integers(0, 40), sizes)
def test_shares_cover_everything_once_in_order_and_evenly(count, size):
    shares = [range(count)[World(rank, size).share(count)] for rank in range(size)]
    assert [index for share in shares for index in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(st.lists(st.integers(1, 1000), max_size=30), sizes)
def test_a_deal_covers_everything_once_and_loads_differ_by_at_most_one_thing(costs, size):
    hands = [World(rank, size).balanced_share(costs) for rank in range(size)]
    assert sorted(index for hand in hands for index in hand) == list(range(len(costs)))
    loads = [sum(costs[index] for index in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(costs, default=0)


@pytest.mark.usefixtures("workplace")
def test_only_training_takes_several_processes(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in invoke("doctor", **USUAL).stderr
    assert "without torchrun" in invoke("eval", model="tiny").stderr
