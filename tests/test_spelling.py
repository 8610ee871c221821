"""An error gives the right name, as its caller would write it."""

import pytest

import grpo
from commands import USUAL, invoke
from grpo.config.names import KNOWN_AS, as_keywords
from grpo.config.settings import Config, flag

pytestmark = pytest.mark.usefixtures("workplace")


def test_other_trainers_names_lead_to_settings_that_exist():
    assert set(KNOWN_AS) <= set(Config.model_fields)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("num_generations", "group_size"),
        ("learning_rate", "lr"),
        ("max_completion_length", "max_new_tokens"),
        ("output_dir", "out"),
        ("num_generation", "group_size"),
        ("temprature", "temperature"),
    ],
)
def test_a_wrong_name_gets_the_right_one_as_a_flag_a_keyword_or_a_key(given, meant, tmp_path):
    for spelled in (flag(given), f"--{given}"):
        assert f"Use {flag(meant)}." in invoke("train", spelled, "1").stderr
    with pytest.raises(grpo.UserError, match=f"^{given}= is no setting. Use {meant}=.$"):
        grpo.train(**{given: 1})
    (tmp_path / "run.toml").write_text(f"{given} = 1")
    assert f"run.toml is no setting. Use {meant}." in invoke("train", config="run.toml").stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["train", "--num-gpus"], "No such option: --num-gpus.\n"),
        (["train", "--clip-high"], "table [objective] of --config"),
        (["train", "--chat-template-kwargs"], "table [chat_template_kwargs] of --config"),
        (["eval", "--learning-rate"], "is for grpo train, as --lr"),
        (["train", "--max_new_tokens"], "Use --max-new-tokens."),
    ],
)
def test_a_flag_that_belongs_elsewhere_or_nowhere_gets_no_wrong_suggestion(words, expected):
    result = invoke(*words)
    assert result.exit_code == 2
    assert expected in result.stderr


@pytest.mark.parametrize(
    "words", [[], ["train"], ["train", "--steps"], ["report"], ["check", "a.py:b"]], ids=str
)
@pytest.mark.parametrize("stray", ["\x1b]0;title\x07", "--\x1b]0;title\x07"])
def test_a_stray_argument_is_echoed_as_text(words, stray):
    result = invoke(*words, stray)
    assert result.exit_code
    assert "\x1b" not in result.output
    assert "title" in result.output


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"group_size": 1}, "group_size= is 1"),
        ({"temperature": 0.0}, "temperature= is 0.0"),
        ({"prompt_column": "question"}, "with prompt_column="),
        ({"processing_class": 1}, "Use tokenizer="),
    ],
)
def test_errors_in_python_name_keywords(settings, words):
    with pytest.raises(grpo.UserError, match=words) as caught:
        grpo.train(**USUAL | settings)
    assert "--" not in str(caught.value)


def test_only_our_flags_become_keywords():
    message = "Use --lora-rank 16 or --no-chat, not a--lr or torchrun --nproc-per-node 2 (--lr)."
    assert as_keywords(message, Config.model_fields) == (
        "Use lora_rank=16 or chat=False, not a--lr or torchrun --nproc-per-node 2 (lr=)."
    )
