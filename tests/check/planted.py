"""Faulty losses: one edit each to a correct source, by hand and mechanically."""

import ast
import copy
import os

import numpy as np
import torch

GRPO = """
def loss(logp, old_logp, ref_logp, advantages, mask):
    a = advantages[:, None]
    ratio = xp.exp(logp - old_logp)
    policy = -xp.minimum(ratio * a, xp.clip(ratio, 0.8, 1.2) * a)
    gap = ref_logp - logp
    kl = xp.exp(gap) - gap - 1
    terms = policy + 0.04 * kl
    return ((terms * mask).sum(1) / mask.sum(1)).mean()
"""
GSPO = """
def loss(logp, old_logp, ref_logp, advantages, mask):
    ratio = xp.exp(((logp - old_logp) * mask).sum(1) / mask.sum(1))
    return -xp.minimum(ratio * advantages, xp.clip(ratio, 0.9997, 1.0004) * advantages).mean()
"""
CISPO = """
def loss(logp, old_logp, ref_logp, advantages, mask):
    weight = stop(xp.clip(xp.exp(logp - old_logp), 0, 5))
    terms = -weight * advantages[:, None] * logp + 0.001 * (logp - ref_logp) ** 2 / 2
    return (terms * mask).sum() / mask.sum()
"""
GUARDED = GRPO.replace("(logp - old_logp)", "(xp.clip(logp - old_logp, -2, 2))")
SURROGATE = "-xp.minimum(ratio * a, xp.clip(ratio, 0.8, 1.2) * a)"
MEAN = "((terms * mask).sum(1) / mask.sum(1)).mean()"

# name: (source, text, its replacement, words of the report)
FAULTS = {
    "unmasked": (GRPO, MEAN, "terms.mean()", "padding leaks"),
    "unmasked_sum": (GRPO, "(terms * mask)", "terms", "padding leaks"),
    "tiny_kl_unmasked": (GRPO, "(terms * mask)", "(policy * mask + 1e-4 * kl)", "padding leaks"),
    "mask_shifted": (GRPO, "terms * mask", "terms * xp.roll(mask, 1, 1)", "padding leaks"),
    "holes_filled": (
        GRPO,
        "terms * mask",
        "terms * ((mask * 0 + 1).cumsum(1) <= mask.sum(1)[:, None])",
        "left padding",
    ),
    "ratio_reads_padding": (GSPO, "old_logp) * mask)", "old_logp) * 1)", "padding leaks"),
    "ratio_counts_padding": (GSPO, "mask.sum(1)", "mask.shape[1]", "padding is counted"),
    "maximum": (GRPO, "minimum", "maximum", "wrong side"),
    "clip_alone": (GRPO, SURROGATE, "-xp.clip(ratio, 0.8, 1.2) * a", "wrong side"),
    "minimum_first": (GRPO, SURROGATE, "-xp.clip(ratio, 0, 1.2) * a", "wrong side"),
    "clip_around_0": (GRPO, "0.8, 1.2", "-0.2, 0.2", "no gradient"),
    "inverted": (GRPO, "logp - old_logp", "old_logp - logp", "inverted"),
    "inverted_sequence": (GSPO, "logp - old_logp", "old_logp - logp", "inverted"),
    "ratio_to_reference": (GRPO, "logp - old_logp", "logp - ref_logp", "reads ref_logp"),
    "no_exp": (GRPO, "xp.exp(logp - old_logp)", "logp - old_logp", "exp() missing"),
    "ratio_of_logs": (GRPO, "xp.exp(logp - old_logp)", "logp / old_logp", "not exp(logp - old"),
    "ratio_squared": (GRPO, "exp(logp - old_logp)", "exp(logp - old_logp) ** 2", "no known loss"),
    "product_of_ratios": (GSPO, " / mask.sum(1)", "", "combines an answer"),
    "kl_subtracted": (GRPO, "+ 0.04", "- 0.04", "wrong sign"),
    "policy_negated": (GRPO, "policy +", "-policy +", "wrong sign"),
    "k1_negated": (GRPO, "xp.exp(gap) - gap - 1", "gap", "wrong sign"),
    "kl_swapped": (GRPO, "ref_logp - logp", "logp - ref_logp", "swapped"),
    "kl_to_old": (GRPO, "ref_logp - logp", "old_logp - logp", "from old_logp"),
    "kl_offset": (GRPO, "gap - 1", "gap", "not 0"),
    "kl_summed": (
        GRPO,
        MEAN,
        MEAN.replace("terms", "policy") + " + (kl * mask).sum()",
        "KL's tokens",
    ),
    "along_tokens": (GRPO, "advantages[:, None]", "advantages", "advantages[:, None]"),
    "across_rows": (GSPO, "ratio * advantages,", "ratio * advantages[:, None],", "Fault"),
    "mean_advantage": (GRPO, "advantages[:, None]", "advantages.mean()", "another answer"),
    "recentred": (GRPO, "[:, None]", "[:, None] - advantages.mean()", "another answer"),
    "rows_rolled": (GRPO, "advantages[:", "xp.roll(advantages, 1)[:", "order of the rows"),
    "advantage_sign": (GRPO, "advantages[:", "xp.sign(advantages)[:", "not proportional"),
    "advantage_capped": (GRPO, "advantages[:", "xp.clip(advantages, -5, 5)[:", "not proportional"),
    "advantage_abs": (GRPO, "advantages[:", "abs(advantages)[:", "opposite advantages"),
    "length_plus_1": (GRPO, "mask.sum(1)", "(mask.sum(1) + 1)", "weights tokens"),
    "root_length": (GRPO, "mask.sum(1)", "mask.sum(1) ** 0.5", "weights tokens"),
    "long_rows_differ": (GRPO, "mask.sum(1)", "xp.clip(mask.sum(1), 1, 16)", "no known loss"),
    "rows_summed": (GRPO, ".mean()", ".sum()", "weights tokens"),
    "halved": (GRPO, ".mean()", ".mean() / 2", "0.5 times GRPO"),
    "nan": (GRPO, "xp.exp(gap)", "xp.log(gap)", "NaN"),
    "base_2": (GRPO, "xp.exp(logp - old_logp)", "2 ** (logp - old_logp)", "nearest is GRPO"),
    "rewards_only": (GRPO, "advantages[:", "xp.clip(advantages, 0, None)[:", "is negative"),
    "tight_guard": (GRPO, "(logp - old_logp)", "(xp.clip(logp - old_logp, -1, 1))", "no known"),
    "guarded_kl_subtracted": (GUARDED, "+ 0.04", "- 0.04", "wrong sign"),
    "noisy": (GRPO, ".mean()", ".mean() + random()", "two results"),
}
# Values cannot show these.
GRADIENT_FAULTS = {
    "ratio_detached": (GRPO, "exp(logp - old", "exp(stop(logp) - old", "no gradient"),
    "loss_detached": (GRPO, MEAN, f"stop({MEAN})", "no gradient"),
    "kl_detached": (GRPO, "0.04 * kl", "0.04 * stop(kl)", "KL has no gradient"),
    "kl_half_detached": (GRPO, "exp(gap)", "exp(stop(gap))", "KL"),
    "old_logp_ignored": (GRPO, "logp - old_logp", "logp - stop(logp)", "old_logp is ignored"),
    "weight_not_stopped": (CISPO, "stop(", "(", "stop-gradient is missing"),
    "clip_keeps_gradient": (
        GRPO,
        "xp.clip(ratio, 0.8, 1.2)",
        "(ratio + stop(xp.clip(ratio, 0.8, 1.2) - ratio))",
        "its gradient is not",
    ),
}


def build(source, library):
    if library == "jax":
        import jax

        xp, stop = jax.numpy, jax.lax.stop_gradient
    else:
        xp, stop = (torch, torch.Tensor.detach) if library == "torch" else (np, np.asarray)
    names = {"xp": xp, "stop": stop, "random": np.random.default_rng(0).random}
    exec(source, names)
    return names["loss"]


def plant(name, library):
    source, text, replacement, words = (FAULTS | GRADIENT_FAULTS)[name]
    assert text in source
    return build(source.replace(text, replacement), library), words


OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div, ast.Add],
    ast.Div: [ast.Mult],
}
ATTRIBUTES = {"minimum": "maximum", "sum": "mean", "mean": "sum", "exp": "expm1"}
STRIDE = 1 if os.environ.get("ALL_MUTANTS") else 20
LOGPS = ("logp", "old_logp", "ref_logp")


def mutants(source):
    """Every source that differs by one operator, operand, name, number or stop-gradient."""
    tree, seen = ast.parse(source), set()
    for index, node in enumerate(ast.walk(tree)):
        for replacement in _replacements(node):
            changed = copy.deepcopy(tree)
            target = list(ast.walk(changed))[index]
            target.__class__, target.__dict__ = type(replacement), vars(replacement)
            if (text := ast.unparse(changed)) not in seen:
                seen.add(text)
                yield text


def _replacements(node):
    match node:
        case ast.BinOp(left, operator, right):
            yield from (ast.BinOp(left, new(), right) for new in OPERATORS.get(type(operator), []))
            yield from (left, right, ast.Call(ast.Name("stop"), [node], []))
            if isinstance(operator, ast.Sub | ast.Div):
                yield ast.BinOp(right, operator, left)
        case ast.UnaryOp(_, operand):
            yield operand
        case ast.Name(name) if name in LOGPS:
            yield from (ast.Name(other) for other in LOGPS if other != name)
        case ast.Attribute(value, name) if name in ATTRIBUTES:
            yield ast.Attribute(value, ATTRIBUTES[name])
        case ast.Constant(int() | float() as number):
            yield from (ast.Constant(new) for new in (number + 1, number - 1, 0) if new != number)
