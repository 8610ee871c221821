import pytest
import torch
from transformers import AutoModelForSequenceClassification

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from tiny import EOS, episode, save_tiny, tiny_model, tiny_tokenizer

ROWS = [Row("1+2?", {}, "line 1"), Row([{"role": "user", "content": "4?"}], {}, "line 2")]


def save_classifier(folder, labels=1, **tokenizer):
    config = tiny_model(num_labels=labels).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny_tokenizer(**tokenizer).save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder)


def test_the_reward_is_the_first_logit_on_prompt_and_completion(tmp_path):
    model = save_classifier(tmp_path / "judge")
    model.config.pad_token_id = EOS
    texts = ["1+2?3", "<s>u:4?</s>a:ab</s>"]
    ids = tiny_tokenizer()(texts, add_special_tokens=False).input_ids
    expected = [{"judge": model(torch.tensor([each])).logits[0, 0].item()} for each in ids]
    for spec in (model.train(), f"model:{tmp_path / 'judge'}"):
        rewards = Rewards(load_rewards([spec]), ROWS)
        scores = rewards.score(
            ROWS, [episode([0], [1], text) for text in ("3", "ab")], TrainerState(0, 1, 0)
        )
        assert scores.rewards == [pytest.approx(each) for each in expected]


def test_a_model_that_would_give_meaningless_rewards_is_refused(tmp_path):
    save_classifier(tmp_path / "two", labels=2)
    for spec, words in [
        (f"model:{save_tiny(tmp_path / 'causal')}", "rewards would be random"),
        (tiny_model(), "is a language model"),
        (f"model:{tmp_path / 'two'}", "has 2 labels"),
        (f"model:{tmp_path}", "Cannot load"),
        (save_classifier(tmp_path / "bare", template=None), "line 2 .* no chat template"),
    ]:
        with pytest.raises(UserError, match=words):
            Rewards(load_rewards([spec]), ROWS)
