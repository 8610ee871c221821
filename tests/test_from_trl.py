"""A TRL job, converted."""

import warnings
from dataclasses import fields
from itertools import chain
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments

import grpo
from commands import USUAL, invoke, metrics, train
from grpo import Objective, from_trl
from grpo.config.settings import resolve
from grpo.config.trl_options import CHECKED, CONVERTED, DROPPED, NOTED, REFUSED
from grpo.core.peers import TRL_DEFAULTS
from grpo.data import read_rows
from grpo.rewards.text import tag_count
from tiny import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("workplace")
ON_CPU = {"use_cpu": True, "bf16": False}
# In the manner of open-r1's.
RECIPE = """
model_name_or_path: some/model
model_revision: main
torch_dtype: bfloat16
dataset_name: some/problems
dataset_prompt_column: prompt
system_prompt: "ab"
chat_template: "{% for m in messages %}{{ m.content }}:{% endfor %}"
use_vllm: true
eval_strategy: no
gradient_accumulation_steps: 2
gradient_checkpointing_kwargs:
  use_reentrant: false
learning_rate: 1e-3
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs:
  min_lr_rate: 0.1
max_prompt_length: 512
max_completion_length: 4
max_steps: -1
num_generations: 4
num_train_epochs: 1
per_device_train_batch_size: 4
push_to_hub: true
reward_funcs: [accuracy, format, tag_count]
reward_weights: [1.0, 1.0, 0.5]
save_strategy: "epoch"
warmup_ratio: 0.1
"""


def test_every_field_has_exactly_one_fate_and_its_default_is_accepted():
    tables = [CONVERTED.keys() | TRL_DEFAULTS.keys(), CHECKED, DROPPED, NOTED, REFUSED]
    for kind in (GRPOConfig, ModelConfig, ScriptArguments):
        for field in fields(kind):
            assert sum(field.name in table for table in tables) == 1, field.name
    config = GRPOConfig(**ON_CPU)
    from_nothing = from_trl(ON_CPU | {"output_dir": config.output_dir})
    assert from_trl(config) == from_nothing | {"gradient_checkpointing": True}
    assert from_trl(config.to_dict()) == from_trl(config)
    assert resolve(from_nothing).make_objective() == Objective.from_trl()


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_would_change_the_result_is_refused_by_name(name):
    with pytest.raises(grpo.UserError, match=f"{name} is 0.5: .{{10}}"):
        from_trl({name: 0.5})


def test_every_converted_option_changes_the_settings():
    base = {
        "use_peft": True,
        "reward_funcs": ["c.d"],
        "lora_target_modules": ["q_proj"],
        "dataset_name": "a/b",
        "eval_strategy": "steps",
        "lr_scheduler_type": "cosine_with_min_lr",
    }
    special = {
        "num_generations": 4,
        "per_device_train_batch_size": 16,
        "steps_per_generation": 2,
        "generation_batch_size": 16,
        "use_peft": False,
        "eval_strategy": "no",
        "save_strategy": "no",
        "lr_scheduler_type": "linear",
        "lr_scheduler_kwargs": {"min_lr": 1e-7},
        "model_init_kwargs": {"dtype": "bfloat16"},
        "report_to": "wandb",
        "dataset_configs": ["c"],
        "reward_funcs": ["a.b"],
    }
    for name, usual in CONVERTED.items():
        value = "bfloat16" if usual is None or isinstance(usual, str) else special.get(name)
        value = not usual if isinstance(usual, bool) else value or usual + 2
        needed = {"use_vllm": True} if "vllm" in name else {}
        changed = from_trl(base | needed | {name: special.get(name, value)})
        assert changed != from_trl(base | needed), name


def test_answers_and_optimiser_steps_become_prompts_and_batches():
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    sizes |= {"steps_per_generation": 6, "num_generations": 4, "num_iterations": 2}
    found = from_trl(GRPOConfig(**ON_CPU, **sizes, max_steps=60, warmup_steps=3, save_steps=12))
    wanted = {"prompts_per_step": 6, "mini_batches": 3, "updates_per_batch": 2, "steps": 10}
    assert found | wanted | {"warmup_steps": 0.05, "save_every": 2} == found
    assert "keep_checkpoints" not in found
    assert from_trl(GRPOConfig(**ON_CPU, save_total_limit=3))["keep_checkpoints"] == 3


def test_a_recipe_trains_and_flags_win_over_it():
    Path("recipe.yaml").write_bytes(RECIPE.replace("\n", "\r\n").encode("utf-16"))
    with pytest.warns(UserWarning, match="push_to_hub|max_prompt_length|accuracy|save_strategy"):
        found = from_trl("recipe.yaml")
    assert (found["data"], found["epochs"], found["lr"]) == ("hf:some/problems::train", 1, 1e-3)
    assert found["reward"][::2] == ["math", "tag_count"]
    result = train(config="recipe.yaml", reward=["json", "think", "rewards.py:digits"])
    assert result.exit_code == 0
    assert "push_to_hub is not done" in result.stderr
    assert [line["lr"] for line in metrics()] == pytest.approx([0, 1e-3, 5.5e-4])
    assert Path("run/model/chat_template.jinja").read_text() == found["chat_template"]


PROBLEMS = [{"problem": f"{n}+1?", "solution": f"So \\boxed{{{n + 1}}}."} for n in range(12)]
CHANGED = {"model_name_or_path": "tiny", "output_dir": "run", "max_steps": 2, **ON_CPU}
CHANGED |= {"max_completion_length": 4, "activation_checkpointing": True}


@pytest.fixture
def problems(workplace, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    table = Dataset.from_list(PROBLEMS)
    table.to_parquet("problems/part-0.parquet")
    table.to_csv("problems.csv")
    table.save_to_disk("saved")
    DatasetDict(train=table).save_to_disk("splits")


def recipe(**options):
    (file := Path("recipe.yaml")).write_text(yaml.safe_dump(options))
    return file


@pytest.mark.usefixtures("problems")
@pytest.mark.parametrize("own", [{}, {"system_prompt": "ab"}])
def test_a_recipe_without_rewards_trains_with_open_r1_s_defaults(own):
    result = invoke("train", config=recipe(dataset_name="problems", **CHANGED, **own))
    assert result.exit_code == 0, result.stderr
    config = resolve({}, Path("run/config.toml"))
    assert (
        config.reward == from_trl({"reward_funcs": ["accuracy", "format", "tag_count"]})["reward"]
    )
    assert (config.chat, config.answer_column, config.lr) == (True, "solution", 1e-6)
    assert config.gradient_checkpointing
    assert "+1?" in Path("run/samples.jsonl").read_text()
    assert invoke("train", out="run", resume=True, steps=3).exit_code == 0


@pytest.mark.usefixtures("problems")
@pytest.mark.parametrize(
    "name", ["./problems", "problems/part-0.parquet", "problems.csv", "saved", "splits"]
)
def test_a_recipe_s_data_may_be_any_local_folder_or_file(name):
    settings = from_trl(recipe(dataset_name=name, system_prompt="ab"))
    rows = read_rows(settings["data"], settings["prompt_column"])
    assert [{"problem": row.prompt, **row.columns} for row in rows] == PROBLEMS
    assert len(settings["reward"]) == 3


@pytest.mark.usefixtures("problems")
@pytest.mark.parametrize("name", ["problems", "problems.csv", "saved", "splits"])
def test_rows_are_held_out_of_local_data_that_has_no_test_split(name):
    settings = from_trl(recipe(dataset_name=name, system_prompt="ab", eval_strategy="steps"))
    assert "eval_data" not in settings


def test_open_r1_reads_prompt_before_problem_and_a_named_column_before_both():
    rows = [{"problem": "a", "prompt": "b", "question": "c"}]
    for named, text in ((None, "b"), ("problem", "a"), ("question", "c")):
        settings = from_trl({"reward_funcs": ["format"], "dataset_prompt_column": named})
        assert read_rows(rows, settings["prompt_column"])[0].prompt == text


def test_a_recipe_for_a_reward_of_one_s_own_is_not_taken_for_open_r1_s():
    file = recipe(dataset_name="a/b")
    with pytest.warns(UserWarning, match="names no reward"):
        assert not {"reward", "answer_column", "prompt_column"} & from_trl(file).keys()
    for flags in ({"reward": "json"}, {"agent": "a.py:b"}):
        config = resolve(flags, file)
        assert (config.chat, config.answer_column) == (False, "answer")
    assert resolve({"data": "other.jsonl"}, file).reward == resolve({}, file).reward


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"activation_checkpointing": True, "gradient_checkpointing": False}, True),
        ({"activation_checkpointing": False, "gradient_checkpointing": True}, False),
        ({"gradient_checkpointing": True}, True),
    ],
)
def test_checkpointing_is_honoured_under_either_name_and_the_newer_wins(options, wanted):
    for config in (options, recipe(**options), GRPOConfig(**ON_CPU, **options)):
        assert from_trl(config)["gradient_checkpointing"] is wanted


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"max_tool_calling_iterations": 0}, {"max_turns": 1}),
        ({"shuffle_dataset": None}, {"shuffle": False}),
        ({"chat_template_kwargs": '{"a": 1}'}, {"chat_template_kwargs": {"a": 1}}),
        (
            {"dtype": "bfloat16", "model_init_kwargs": {"dtype": "float32"}, "bf16": False},
            {"precision": "float32"},
        ),
    ],
)
def test_a_value_means_what_it_does_in_trl(options, wanted):
    assert (found := from_trl(options)) | wanted == found


def test_the_flag_that_a_refusal_asks_for_lifts_it():
    file = recipe(datasets=[{"path": "a/b"}], model_revision="v2")
    assert resolve({"data": "rows.jsonl", "model": "tiny"}, file).data == "rows.jsonl"


def test_a_flag_leaves_nothing_stale_that_came_from_the_recipe():
    (file := Path("recipe.yaml")).write_text("loss_type: dr_grpo\nmax_completion_length: 64")
    assert resolve({"method": "gspo"}, file).make_objective() == Objective.preset("gspo")
    assert resolve({"max_new_tokens": 512}, file).make_objective().length_constant == 512


def test_tag_count_pays_a_quarter_for_each_tag_that_stands_once():
    whole = "<think>\na\n</think>\n<answer>\nb\n</answer>"
    assert tag_count([whole, whole + "\n</answer>", "<think>a", ""]) == [1, 0.75, 0, 0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rat: 1", "Did you mean learning_rate"),
        ("max_steps: many", "max_steps is 'many': it must be a whole number"),
        ("num_generations: 14", "Add num_processes"),
        ("num_generations: 0", "1 or more"),
        ("lr_scheduler_type: polynomial", "use one of constant"),
        ("reward_funcs: [code]", "Pass --reward"),
        ("epsilon: -1", "epsilon is -1"),
        ("seed: 1\nseed: 2", "seed twice"),
        ("eval_strategy: often", "use no, steps or epoch"),
        ("dtype: float16", "use bfloat16"),
        ("dtype: half", "use bfloat16"),
        ("model_init_kwargs: {tie_word_embeddings: false}", "model_init_kwargs is"),
        ("accelerator_config: {gradient_accumulation_kwargs: {num_steps: 4}}", "set the sizes"),
        ("{dataset_name: a/b, dataset_config: c, dataset_configs: [d]}", "name one"),
        ("{dataset_name: rows.jsonl, dataset_train_split: dev}", "has no splits"),
        ("env: {A: b}", "in the shell"),
        ("- a", "must hold"),
        ("a: [", "must be YAML"),
        (yaml.safe_dump({"fp16": True, "min_p": 0.1}), "(?s)fp16 is True.*min_p is 0.1"),
    ],
)
def test_a_bad_recipe_names_its_fault(text, words):
    Path("recipe.yml").write_text(text)
    with pytest.raises(grpo.UserError, match=words):
        from_trl("recipe.yml")


def test_verl_s_options_are_accepted_where_they_change_nothing():
    idle = {"use_kl_in_reward": False, "gamma": 1.0, "ppo_kl_coef": 0.3, "rollout_rs": None}
    assert Objective.from_verl(**idle) == Objective.from_verl()
    with pytest.raises(ValueError, match="use_kl_in_reward is True"):
        Objective.from_verl(use_kl_in_reward=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"max_steps": 3, "gradient_accumulation_steps": 2, "beta": 0.1}),
        (
            "llama",
            {"max_steps": 6, "num_iterations": 2, "loss_type": "dr_grpo", "temperature": 0.8},
        ),
    ],
)
def test_on_the_same_samples_trl_and_grpo_end_in_the_same_weights(family, options):
    tiny_model(family, attention_dropout=0.0).save_pretrained("tiny")
    tuned = {"lr_scheduler_type": "cosine", "warmup_steps": 1, "weight_decay": 0.5}
    tuned |= {"max_grad_norm": 0.05, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6}
    sizes = {"num_generations": 4, "max_completion_length": 6, "shuffle_dataset": False}
    config = GRPOConfig("run", **ON_CPU | tuned | sizes | options, learning_rate=1e-2)
    rows, sampled = [{"prompt": f"{n}+{n}?"} for n in range(12)], {}

    def reward(completion_ids, prompts, trainer_state, **_):
        if "a" not in prompts:  # a step's first call has its samples
            sampled.setdefault(trainer_state.global_step, completion_ids)
        return [sum(ids) % 5 / 4 for ids in completion_ids]

    own = {"model": USUAL["model"], "data": rows, "eval_data": [{"prompt": "a"}], "reward": reward}
    ours = grpo.train(**from_trl(config) | own).model.state_dict()
    assert min(line["grad_norm"] for line in metrics()) > 0.05  # so clipping acts
    replay, tokenizer = chain(*sampled.values()), tiny_tokenizer()
    tokenizer.pad_token = "</s>"

    def same_samples(prompts, trainer):
        prompt_ids = tokenizer(prompts)["input_ids"]
        completion_ids = [next(replay) for _ in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    with warnings.catch_warnings(action="ignore"):
        theirs = GRPOTrainer(
            "tiny",
            reward,
            config,
            Dataset.from_list(rows),
            processing_class=tokenizer,
            rollout_func=same_samples,
        )
        theirs.train()
    assert next(replay, None) is None
    start = tiny_model(family).state_dict()
    for name, weight in theirs.model.state_dict().items():
        assert (weight - start[name]).abs().max() > 1e-3
        torch.testing.assert_close(ours[name], weight, atol=2e-5, rtol=0, msg=name)
