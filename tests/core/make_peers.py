"""Recompute the values in peers.json by calling TRL and verl, in float64 on the CPU.

It needs an environment of its own, without this project. With Python 3.11:

    python -m venv peers-venv && . peers-venv/bin/activate
    pip install torch==2.13.0
    pip install --no-deps verl==0.9.1
    pip install trl==1.20.0 transformers==5.27.1 tensordict==0.10.0
    pip install cachetools codetiming fastapi hydra-core peft pillow ray torchdata uvicorn

pip then warns that verl lacks some dependencies and asks for an older transformers. Its losses and
advantages use neither.

    python tests/core/make_peers.py          # exits with 1 if a value is missing or differs
    python tests/core/make_peers.py --write  # stores the recomputed values

To add a record, write its "peer", its "settings" and either "batch" (under "losses") or "rewards"
(under "advantages"), run with --write, and raise the count in test_peers.py.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from tensordict import TensorDict
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer
from verl import DataProto
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.config import ActorConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss

PATH = Path(__file__).with_name("peers.json")
RTOL, ATOL = 1e-6, 1e-9  # as in test_peers.py
# These act on entropies, a sampler's log-probabilities or end tokens, which no batch holds.
UNSUPPORTED = {
    *("entropy_coef", "top_entropy_quantile", "use_vllm", "mask_truncated_completions"),
    *("entropy_coeff", "rollout_is"),
}


class FedTrainer(GRPOTrainer):
    """TRL's trainer, with given numbers in place of the model's outputs and the rewards."""

    logp = rewards = None

    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        return self.logp, torch.zeros_like(self.logp), None

    def _calculate_rewards(self, *args):
        return self.rewards  # TRL's own method would round them to float32

    def _generate(self, prompts):
        ids = [[0] for _ in prompts]
        return ids, ids, None, [""] * len(prompts), None, None, {}, None, []


def trl_trainer(folder, settings, rows, group_size, reward_count=1):
    """A trainer that takes the batch as one micro-batch. Its tiny model is never run."""
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1}
    model = LlamaConfig(vocab_size=1, num_hidden_layers=1, bos_token_id=0, eos_token_id=0, **sizes)
    LlamaForCausalLM(model).save_pretrained(folder)  # TRL loads the reference from a folder
    words = Tokenizer(WordLevel({"end": 0}, unk_token="end"))
    config = GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=1,
        num_generations=group_size,
        use_cpu=True,
        bf16=False,
        report_to="none",
        **settings,
    )
    trainer = FedTrainer(
        model=folder,
        args=config,
        reward_funcs=[lambda **_: None] * reward_count,
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
        train_dataset=Dataset.from_dict({"prompt": ["end"]}),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1  # the training loop would set it
    return trainer


def trl_loss(settings, batch):
    mask = batch["mask"]
    prompts = torch.zeros(len(mask), 1, dtype=torch.long)
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": torch.zeros_like(mask, dtype=torch.long),
        "completion_mask": mask,
        "advantages": batch["advantages"],
        "old_per_token_logps": batch["old_logp"],
        "ref_per_token_logps": batch["ref_logp"],
        "num_items_in_batch": mask.sum(),
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl_trainer(folder, settings, rows=len(mask), group_size=len(mask))
        trainer.logp = batch["logp"]
        return trainer._compute_loss(trainer.model, inputs)


def trl_advantages(settings, rewards):
    """`rewards` is (groups, G), or (groups, G, J) for J reward functions."""
    groups, group_size = rewards.shape[:2]
    rewards = rewards.reshape(groups * group_size, -1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl_trainer(folder, settings, len(rewards), group_size, rewards.shape[1])
        trainer.rewards, trainer.logp = rewards, torch.zeros(len(rewards), 1)
        scored = trainer._generate_and_score_completions([{"prompt": "end"} for _ in rewards])
    return scored["advantages"].reshape(groups, group_size)


def verl_loss(settings, batch):
    policy = {f.name: settings[f.name] for f in fields(PolicyLossConfig) if f.name in settings}
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        use_dynamic_bsz=True,
        policy_loss=PolicyLossConfig(**policy),
        **{name: value for name, value in settings.items() if name not in policy},
    )
    mask = batch["mask"]
    rows, width = mask.shape
    tensors = {
        "prompts": torch.zeros(rows, 1, dtype=torch.long),
        "responses": torch.zeros(rows, width, dtype=torch.long),
        "attention_mask": torch.ones(rows, 1 + width, dtype=torch.long),
        "response_mask": mask,
        "advantages": batch["advantages"][:, None] * mask,
        "old_log_probs": batch["old_logp"],
        "ref_log_prob": batch["ref_logp"],
    }
    data = TensorDict(tensors, batch_size=[rows])
    assign_non_tensor(data, dp_size=1, batch_num_tokens=int(mask.sum()), global_batch_size=rows)
    # verl takes the rows end to end, with each position holding the next token's log-probability.
    # After a prompt of one token, that leaves one unused position at the end of a row.
    log_probs = torch.nn.functional.pad(batch["logp"], (0, 1)).flatten()
    return ppo_loss(config, {"log_probs": log_probs}, data)[0]


def verl_advantages(settings, rewards):
    """`rewards` is (groups, G). Each answer has one token."""
    config = AlgoConfig(**settings)
    groups, group_size = rewards.shape
    by_token = rewards.reshape(-1, 1)
    data = DataProto.from_dict(
        tensors={"token_level_rewards": by_token, "response_mask": torch.ones_like(by_token)},
        non_tensors={"uid": np.arange(groups).repeat(group_size).astype(str).astype(object)},
    )
    data = compute_advantage(
        data,
        config.adv_estimator,
        norm_adv_by_std_in_grpo=config.norm_adv_by_std_in_grpo,
        config=config,
    )
    return data.batch["advantages"].reshape(groups, group_size)


def recompute(record, batches):
    """The peer's results for a record: "loss" and "grad", or "advantages"."""
    peer, settings = record["peer"], record["settings"]
    if unsupported := UNSUPPORTED & settings.keys():
        sys.exit(f"{', '.join(sorted(unsupported))}: the batches lack the inputs that this needs")
    if "rewards" in record:
        rewards = torch.from_numpy(np.array(record["rewards"], dtype=float))  # null becomes NaN
        function = {"trl": trl_advantages, "verl": verl_advantages}[peer]
        return {"advantages": function(settings, rewards).tolist()}
    batch = {
        name: torch.tensor(values, dtype=torch.float64, requires_grad=name == "logp")
        for name, values in batches[record["batch"]].items()
    }
    loss = {"trl": trl_loss, "verl": verl_loss}[peer](settings, batch)
    (grad,) = torch.autograd.grad(loss, batch["logp"])
    return {"loss": loss.item(), "grad": grad.tolist()}


def as_text(content):
    """JSON with one line for each batch and each record."""
    batches = ",\n".join(f'"{name}": {json.dumps(b)}' for name, b in content["batches"].items())
    losses, advantages = (",\n".join(map(json.dumps, content[k])) for k in ("losses", "advantages"))
    return (
        f'{{"about": {json.dumps(content["about"])},\n"batches": {{\n{batches}}},\n'
        f'"losses": [\n{losses}],\n"advantages": [\n{advantages}]}}\n'
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="store the values in peers.json")
    write = parser.parse_args().write
    disable_progress_bar()
    torch.set_default_dtype(torch.float64)  # for the constants that the peers make into tensors

    content = json.loads(PATH.read_text())
    differences, failures = {}, 0
    for record in content["losses"] + content["advantages"]:
        results = recompute(record, content["batches"])
        for key, found in results.items():
            stored = record.get(key, np.nan)
            difference = np.abs(np.subtract(found, stored)).max()
            differences.setdefault(f"{record['peer']} {key}", []).append(difference)
            if not np.allclose(found, stored, rtol=RTOL, atol=ATOL):
                failures += 1
                problem = f"differs by {difference:.3g}" if key in record else "is not stored"
                print(f"{record['peer']} {record['settings']}: {key} {problem}")
        record.update(version=version(record["peer"]), **results)

    for name, values in sorted(differences.items()):
        print(f"{name}: {len(values)} records, largest difference {np.max(values):.3g}")
    if write:
        PATH.write_text(as_text(content))
    return 1 if failures and not write else 0


if __name__ == "__main__":
    sys.exit(main())
