"""The maths of GRPO. It imports numpy and nothing else."""
