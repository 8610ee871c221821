"""GRPO on the built-in sums, in a loop of your own: python sums.py [MODEL] [STEPS]"""

import random
import re
import sys

import numpy as np

import grpo

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 24

pairs = [(a, b) for a in range(2, 50) for b in range(2, min(a, 19) + 1)]
random.Random(0).shuffle(pairs)
rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
held_out, train = rows[:100], rows[100:]


def reward(completion, row):
    """1 if the last number is the sum, and the answer then ends."""
    numbers = re.findall(r"\d+", completion.text)
    return float(numbers[-1:] == [row["answer"]] and not completion.truncated)


def rewards_of(groups, rows):
    return [[reward(each, row) for each in group] for group, row in zip(groups, rows, strict=True)]


def evaluate(policy):
    return np.mean(rewards_of(policy.sample(held_out, greedy=True), held_out))


policy = grpo.Policy(model, max_new_tokens=16)
before = evaluate(policy)
for step in range(steps):
    batch = [train[(4 * step + n) % len(train)] for n in range(4)]
    groups = policy.sample(batch, group_size=8)
    rewards = rewards_of(groups, batch)
    metrics = policy.forward_backward(groups, grpo.group_advantages(rewards))
    policy.optim_step()
    print(f"step {step + 1}: reward {np.mean(rewards):.2f}, KL {metrics['kl']:.4f}")
print(f"Held out: {before:.2f} before, {evaluate(policy):.2f} after")
policy.save("sums-model")
