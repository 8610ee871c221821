"""The shortcuts that keep a report small, against reading everything."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.report.charts import axis_over
from grpo.report.summary import MAX_POINTS, Point, Series
from grpo.storage.parsing import offset_of_step, read_lines
from grpo.storage.schema import MAX_NUMBER, StepMetrics


@given(st.integers(1, 2000), st.floats(0, 1))
def test_a_point_is_the_mean_and_extremes_of_its_steps(length, density):
    rng, series = np.random.default_rng(length), Series()
    lines = np.flatnonzero(rng.random(length) <= density)
    values = rng.normal(size=len(lines))
    for line, value in zip(lines.tolist(), values.tolist(), strict=True):
        series.add(line, Point(line + 1, value, value, value))
    points = [point for stretch in series.stretches() for point in stretch]
    assert len(points) <= MAX_POINTS
    assert series.width == 1 or length > MAX_POINTS
    indices = lines // series.width
    for point, index in zip(points, np.unique(indices), strict=True):
        own = values[indices == index]
        expected = lines[indices == index].mean() + 1, own.mean(), own.min(), own.max()
        assert (point.step, point.mean, point.low, point.high) == pytest.approx(expected)


@given(st.lists(st.floats(-MAX_NUMBER, MAX_NUMBER), max_size=4))
def test_an_axis_holds_zero_and_every_value_and_its_labels_are_true(values):
    axis = axis_over(values)
    assert all(0 <= axis.position(value) <= 100 for value in [0, *values])
    positions, labels = zip(*axis.labels(), strict=True)
    assert 2 <= len(labels) <= 8
    assert positions == pytest.approx(np.linspace(0, 100, len(positions)), abs=0.01)
    assert [float(label.replace("k", "e3")) for label in labels] == list(map(float, axis.ticks))
    assert max(map(len, labels)) <= 9


@given(st.lists(st.integers(1, 200), max_size=30).map(sorted), st.integers(0, 201), st.booleans())
def test_bisecting_finds_what_reading_every_line_finds(tmp_path_factory, steps, wanted, torn):
    path = tmp_path_factory.getbasetemp() / "bisected.jsonl"
    path.write_text("".join(json.dumps({"step": s}) + "\n" for s in steps) + '{"step": 2' * torn)
    found = [line.step for line in read_lines(path, StepMetrics, offset_of_step(path, wanted))]
    assert found == [step for step in steps if step >= wanted]
