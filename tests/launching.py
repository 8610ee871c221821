"""Start real processes on loopback. Run as a script, this is what each of them does."""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import grpo

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
PATIENCE = 600  # seconds, so that a hang fails the test


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_torchrun(*arguments, port=None):
    meeting = "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"
    return start("-m", "torch.distributed.run", *meeting, *arguments)


def start_ranks(count, *arguments):
    """With no launcher to stop the others when one of them fails."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [start(*arguments, **meeting, WORLD_SIZE=str(count), RANK=str(n)) for n in range(count)]


def outputs(*processes):
    try:
        return [process.communicate(timeout=PATIENCE)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()


def train_together(count, runs):
    """Many runs in one launch, since importing torch takes longer than any of them.

    The result has, by run and then by rank, the verdict or the error.
    """
    ranks = start_ranks(count, __file__, json.dumps(runs))
    printed = outputs(*ranks)
    assert not any(rank.returncode for rank in ranks), "\n".join(printed)
    return {
        run["out"]: [Path(f"{run['out']}.{n}.txt").read_text() for n in range(count)]
        for run in runs
    }


def model_of_a_script(seed):
    """A fresh adapter, whose weights each process draws for itself."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained("tiny")
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))


def _train(settings, rank):
    """`object` asks for a model object, and `apart` for a folder that is the first's alone."""
    model = {"model": model_of_a_script(rank)} if settings.pop("object", False) else {}
    apart = settings.pop("apart", False) and rank
    try:
        with contextlib.chdir("elsewhere" if apart else "."):
            return grpo.train(**settings | model).verdict
    except (grpo.UserError, KeyboardInterrupt) as stop:
        return repr(stop)
    finally:
        assert all(weight.numel() for each in model.values() for weight in each.parameters())


if __name__ == "__main__":
    rank, os.fsync = int(os.environ["RANK"]), lambda descriptor: None
    gc.set_threshold(20_000)
    for settings in json.loads(sys.argv[1]):
        Path(f"{settings['out']}.{rank}.txt").write_text(_train(settings, rank))
