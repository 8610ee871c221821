from hypothesis import given
from hypothesis import strategies as st

from grpo.run.loop import row_order


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_each_epoch_visits_every_row_once(rows, size, seed):
    seen = [i for n in range(rows) for i in row_order(rows, seed, range(n * size, (n + 1) * size))]
    for epoch in range(size):
        assert sorted(seen[epoch * rows : (epoch + 1) * rows]) == list(range(rows))
