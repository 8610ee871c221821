"""An advantage for each token: python process_rewards.py [MODEL] [STEPS]

This is process supervision, from section 4.1.3 of DeepSeekMath. Each step of an answer has a
reward, and a token's advantage is the sum of the normalised rewards of the steps from its own on.
"""

import random
import re
import sys

import numpy as np

import grpo

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 30
TERMS = 3  # each is a step of the answer

starts = [(first, gap) for first in range(1, 60) for gap in range(1, 6)]
random.Random(0).shuffle(starts)
series = [[first + gap * n for n in range(4 + TERMS)] for first, gap in starts]
rows = [{"prompt": "".join(f"{n}, " for n in s[:4]).strip(), "answer": s[4:]} for s in series]
held_out, train = rows[:60], rows[60:]


def step_rewards(completion, row):
    """[TERMS]: 1 for each term that is right."""
    terms = [*re.split(r"\s*,\s*", completion.text.strip()), *[""] * TERMS]
    return [float(term == str(right)) for term, right in zip(terms, row["answer"], strict=False)]


def token_advantages(group, row):
    rewards = np.array([step_rewards(each, row) for each in group])  # [G, TERMS]
    normalised = grpo.group_advantages(rewards.reshape(1, -1)).reshape(rewards.shape)
    to_come = np.cumsum(normalised[:, ::-1], axis=1)[:, ::-1]
    for completion, own in zip(group, np.pad(to_come, [(0, 0), (0, 1)]), strict=True):
        ends = ["," in policy.tokenizer.decode([token]) for token in completion.token_ids]
        yield own[np.minimum(np.cumsum([0, *ends[:-1]]), TERMS)]  # 0 after the last step


def evaluate():
    groups = policy.sample(held_out, group_size=4)
    return np.mean([step_rewards(c, r) for g, r in zip(groups, held_out, strict=True) for c in g])


policy = grpo.Policy(model, chat=False, max_new_tokens=4 * TERMS)
before = evaluate()
for step in range(steps):
    batch = [train[(4 * step + n) % len(train)] for n in range(4)]
    groups = policy.sample(batch, group_size=8)
    advantages = [list(token_advantages(*pair)) for pair in zip(groups, batch, strict=True)]
    metrics = policy.forward_backward(groups, advantages) | policy.optim_step()
    print(f"step {step + 1}: KL {metrics['kl']:.4f}, gradient norm {metrics['grad_norm']:.2f}")
print(f"Right terms, held out: {before:.2f} before, {evaluate():.2f} after")
