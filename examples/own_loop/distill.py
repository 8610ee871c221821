"""On-policy distillation: python distill.py [STUDENT] [TEACHER] [STEPS]

The student answers, and the teacher scores those tokens. A token's advantage is the teacher's
log-probability less the student's, so the student's reverse KL to the teacher falls.
"""

import random
import sys

import numpy as np

import grpo

student_name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
teacher_name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-360M-Instruct"
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 20

prompts = [f"What is {a} times {b}?" for a in range(2, 20) for b in range(2, a + 1)]
random.Random(0).shuffle(prompts)
held_out, train = prompts[:30], prompts[30:]

student = grpo.Policy(student_name, beta=0, max_new_tokens=16)  # the teacher is the anchor
teacher = grpo.Policy(teacher_name, frozen=True)


def sample_and_score(prompts):
    """(groups, for each sample the teacher's log-probabilities less the student's)"""
    groups = student.sample(prompts, group_size=4)
    return groups, [
        [logp - each.logprobs for each, logp in zip(group, scores, strict=True)]
        for group, scores in zip(groups, teacher.logprobs(groups), strict=True)
    ]


def reverse_kl(gaps):
    return -np.concatenate([gap for group in gaps for gap in group]).mean()


before = reverse_kl(sample_and_score(held_out)[1])
for step in range(steps):
    groups, gaps = sample_and_score([train[(8 * step + n) % len(train)] for n in range(8)])
    student.forward_backward(groups, gaps, objective={"aggregation": "token_mean"})
    student.optim_step(lr=1e-5)
    print(f"step {step + 1}: KL to the teacher {reverse_kl(gaps):.3f}")
after = reverse_kl(sample_and_score(held_out)[1])
print(f"KL to the teacher for each token, held out: {before:.3f} before, {after:.3f} after")
