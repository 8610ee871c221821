"""Put saved weights back into a policy that is already loaded."""

from pathlib import Path

import torch
from peft import load_peft_weights, set_peft_model_state_dict

from grpo.models.policy import Policy


@torch.no_grad()
def load_trained(policy: Policy, folder: Path) -> None:
    """From a folder that `save_policy` wrote of it."""
    if policy.adapter:
        weights = load_peft_weights(str(folder), device="cpu")
        set_peft_model_state_dict(policy.adapter, weights, policy.adapter.active_adapter)
        return
    # Through transformers, since a file may name and split its tensors otherwise than the model.
    saved = type(policy.model).from_pretrained(folder, dtype=torch.float32)
    for name, weight in policy.trainable().items():
        weight.copy_(saved.get_parameter(name))
