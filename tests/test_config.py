import pytest

from grpo.config.settings import resolve
from grpo.errors import UserError


def test_a_flag_wins_over_the_file_and_the_file_over_the_defaults(tmp_path):
    file = tmp_path / "run.toml"
    file.write_bytes(
        b'\xef\xbb\xbfsteps = 7\r\nmax-new-tokens = 9\r\nbeta = 0\r\nreward = "a.py:b"'
    )
    config = resolve({"steps": 3}, file)
    assert (config.steps, config.max_new_tokens, config.beta) == (3, 9, 0)
    assert config.reward == ["a.py:b"]
    file.write_text(config.to_toml())
    assert resolve({}, file) == config


def test_the_built_in_tasks_defaults_do_not_reach_other_data():
    assert resolve({}).reward == ["number_then_stop"]
    assert resolve({"data": "rows.jsonl"}).reward == ["number"]
    assert resolve({"data": "rows.jsonl"}).max_new_tokens == 256


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("step = 3", "step in .* is no setting"),
        ("steps = 2.5", "steps in .* is 2.5"),
        ("steps = true", "steps in .* is True"),
        ("lr = inf", "lr in .* is inf"),
        ("steps =", "must be TOML"),
        ("group_size = 2\ngroup-size = 3", "twice"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, words):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(UserError, match=words):
        resolve({}, tmp_path / "run.toml")
