"""One trainer on one workload, in a process of its own."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from grpo.utils.process import tune_allocator
from models import RANDOM_MODELS, random_model
from workloads import WHOLE_IMAGES, WORKLOADS, Workload

STARTED = time.perf_counter()
PHASES = ("sampling", "reference", "gradient", "optimizer")
Step = dict[str, Any]  # with seconds, PHASE_seconds, reward and answer_tokens
# For TRL, which cannot read Granite's tool calls without one.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end_of_text|>"},
    },
}


@dataclass(frozen=True)
class Case:
    trainer: str
    workload: str
    model: str
    device: str
    precision: str
    seed: int = 0
    changes: dict[str, Any] = field(default_factory=dict)  # to the workload's fields
    memory_budget: float | None = None


def add_hardware_options(parser: argparse.ArgumentParser, model: str | None) -> None:
    own = "the workload's"
    models = f"a Hub name, a folder, or one of {', '.join(RANDOM_MODELS)}; default: {model or own}"
    parser.add_argument("--model", default=model, help=models)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--precision", default="auto", choices=("auto", "float32", "bfloat16"))


def resolve_precision(options: argparse.Namespace) -> str:
    """In a process of its own: a child's peak memory starts at that of its parent."""
    if options.precision != "auto":
        return options.precision
    code = (
        "from grpo.utils.hardware import *;"
        f"print(choose_dtype('auto', choose_device({options.device!r})))"
    )
    answer = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    if answer.returncode:
        sys.exit(answer.returncode)
    return answer.stdout.strip().removeprefix("torch.")


def measure(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, __file__, json.dumps(asdict(case)), result]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(f"{case.trainer} failed on {case.workload}. Is there enough memory?")
        return json.loads(result.read_text())


def load_grpo(case: Case, workload: Workload) -> Any:
    """Our trainer's Setup for this workload."""
    import torch

    from grpo.run.job import make_job, training_task
    from grpo.run.self_test import PLAIN_PATH
    from grpo.run.setup import load
    from grpo.utils.display import Display
    from grpo.utils.distributed import World

    model, tokenizer = case.model, None
    if case.model in RANDOM_MODELS:
        # Under an adapter, a model object stays in the dtype that it comes in.
        dtype = getattr(torch, case.precision) if workload.lora_rank else torch.float32
        model, tokenizer = random_model(case.model, dtype, case.device)
    job = make_job(
        workload.settings()
        | {name: getattr(case, name) for name in ("device", "precision", "seed", "memory_budget")}
        | {"model": model, "tokenizer": tokenizer, "data": workload.rows(case.seed)}
        | {"eval_data": [workload.rows(case.seed, 1)[0] | {"prompt": "never sampled"}]}
    )
    setup = load(job, training_task(job), Display(), World())
    if workload.image:  # or a step would find the self-test's image encoded already
        setup.policy.tower._cache.clear()
    return on_path(setup, PLAIN_PATH) if case.trainer == "plain" else setup


def on_path(setup: Any, path: Any) -> Any:
    """The Setup, with a new engine on that path."""
    from grpo.inference.engine import LocalEngine

    policy, collector = setup.policy, setup.collector
    engine = LocalEngine(policy, path.runner(policy), collector.renderer.tokenizer)
    return replace(setup, path=path, collector=replace(collector, engine=engine))


def run_grpo(case: Case, workload: Workload) -> list[Step]:
    from arithmetic import useful_flop
    from floors import floors
    from grpo.run.logger import sample_metrics
    from grpo.run.loop import Trainer

    setup = load_grpo(case, workload)
    trainer = Trainer(setup)
    results, groups = list[Step](), list[Any]()
    for _ in range(workload.warm_up + workload.steps):
        began = time.perf_counter() - STARTED
        result = trainer.train_step([workload.lr])
        setup.interrupts.release()
        rollouts = result.rollouts
        metrics = sample_metrics(rollouts) | result.seconds
        flop = useful_flop(setup.policy.model, rollouts.groups, workload.beta)
        peak = peak_bytes(setup.config.device)
        results.append(metrics | {"began": began, "flop": flop, "peak_bytes": peak})
        groups.append(rollouts.groups)
    planner = replace(setup.planner, path=setup.path).like([g for step in groups for g in step])
    estimate = planner.peak_bytes(setup.memory_plan)
    middle = groups[workload.warm_up + workload.steps // 2]
    least = floors(trainer.learner, middle) if case.trainer == "grpo" else None
    return [step | {"estimate_bytes": estimate, "floors": least} for step in results]


class Stopwatch:
    """Times the phases of a trainer that is not ours."""

    def __init__(self, case: Case) -> None:
        self._case, self._marks = case, defaultdict(list)

    def mark(self, name: str, *_: Any, **__: Any) -> None:
        """A step starts, or one of its phases ends."""
        if self._case.device != "cpu":
            import torch

            torch.accelerator.synchronize()
        self._marks[name].append(time.perf_counter())

    def marking(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self.mark(name)
        return result

    def steps(self, logs: list[Step]) -> list[Step]:
        marks = [self._marks[name] for name in ("start", *PHASES)]
        peak = peak_bytes(self._case.device)
        return [
            {"began": times[0] - STARTED, "seconds": times[-1] - times[0], "peak_bytes": peak}
            | {f"{p}_seconds": b - a for p, (a, b) in zip(PHASES, pairwise(times), strict=True)}
            | log
            for log, *times in zip(logs, *marks, strict=True)
        ]


def run_trl(case: Case, workload: Workload) -> list[Step]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    watch, callback = Stopwatch(case), TrainerCallback()
    callback.on_step_begin = partial(watch.mark, "start")
    callback.on_pre_optimizer_step = partial(watch.mark, "gradient")
    callback.on_step_end = partial(watch.mark, "optimizer")

    dtype, model, tokenizer = getattr(torch, case.precision), case.model, None
    with tempfile.TemporaryDirectory() as folder:
        if case.model in RANDOM_MODELS:
            model, tokenizer = random_model(case.model, dtype, case.device)
            if not workload.lora_rank:  # TRL loads its reference from a folder
                model.save_pretrained(folder)
                model = folder
        turns: dict[str, Any] = {"max_completion_length": workload.max_new_tokens}
        if workload.tools:
            tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
            tokenizer.response_template = RESPONSE_TEMPLATE
            turns = {  # TRL's limit is for the whole episode, with the tools' results
                "max_completion_length": 2 * workload.max_turns * workload.max_new_tokens,
                "generation_kwargs": {"max_new_tokens": workload.max_new_tokens},
                "max_tool_calling_iterations": workload.max_turns - 1,
            }
        if workload.image:
            tokenizer = AutoProcessor.from_pretrained(model, padding_side="left", **WHOLE_IMAGES)
        answers = workload.prompts_per_step * workload.group_size
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=case.device == "cpu",
            # TRL's faster settings.
            gradient_checkpointing=False,
            bf16=False,
            model_init_kwargs={"dtype": dtype} if isinstance(model, str) else None,
            # The same work as ours.
            per_device_train_batch_size=answers // workload.trl_passes,
            gradient_accumulation_steps=workload.trl_passes,
            num_generations=workload.group_size,
            **turns,
            max_steps=workload.warm_up + workload.steps,
            beta=workload.beta,
            learning_rate=workload.lr,
            lr_scheduler_type="constant",
            loss_type="grpo",
            use_bias_correction_kl=False,
            shuffle_dataset=False,
            seed=case.seed,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        adapter = LoraConfig(
            task_type="CAUSAL_LM", r=workload.lora_rank, lora_alpha=32, target_modules="all-linear"
        )
        trainer = GRPOTrainer(
            model=model,
            processing_class=tokenizer,
            reward_funcs=workload.reward,
            args=config,
            train_dataset=Dataset.from_list(_rows_in_our_order(workload, case.seed)),
            callbacks=[callback],
            tools=list(workload.tools) or None,
            peft_config=adapter if workload.lora_rank else None,
        )
        if workload.image:  # as ours is
            for part in (trainer.model.model.vision_model, trainer.model.model.connector):
                part.requires_grad_(False)
        for phase, name in {
            "sampling": "_generate",
            "reference": "_generate_and_score_completions",
        }.items():
            setattr(trainer, name, partial(watch.marking, phase, getattr(trainer, name)))
        trainer.train()
    logs = [log for log in trainer.state.log_history if "reward" in log]
    return watch.steps(
        [{"reward": log["reward"], "answer_tokens": log["completions/mean_length"]} for log in logs]
    )


def run_loop(case: Case, workload: Workload) -> list[Step]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import loop

    if workload.lora_rank:
        sys.exit("The plain loop trains no adapter. Install the `benchmark` extra, for TRL.")
    dtype, watch = getattr(torch, case.precision), Stopwatch(case)
    if case.model in RANDOM_MODELS:
        model, tokenizer = random_model(case.model, dtype, case.device)
    else:
        model = AutoModelForCausalLM.from_pretrained(case.model, dtype=dtype).to(case.device)
        tokenizer = AutoTokenizer.from_pretrained(case.model)
    torch.manual_seed(case.seed)
    rows = _rows_in_our_order(workload, case.seed)
    return watch.steps(loop.train(model.eval(), tokenizer, workload, rows, watch.mark))


def _rows_in_our_order(workload: Workload, seed: int) -> list[dict[str, Any]]:
    from grpo.run.loop import row_order

    rows = workload.rows(seed)
    return [rows[i] for i in row_order(len(rows), seed, range(len(rows)))]


TRAINERS = {"trl": run_trl, "loop": run_loop, "plain": run_grpo, "grpo": run_grpo}


def peak_bytes(device: str) -> int:
    """Of the card, or else of the whole process."""
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_reserved()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    tune_allocator()  # as `grpo train` does for itself. Here every trainer gets it.
    case = Case(**json.loads(sys.argv[1]))
    workload = replace(WORKLOADS[case.workload], **case.changes)
    steps = TRAINERS[case.trainer](case, workload)
    kept = ["seconds", *(f"{phase}_seconds" for phase in PHASES), "reward", "answer_tokens"]
    counts = "flop", "peak_bytes", "estimate_bytes", "floors"
    timed = steps[workload.warm_up :]
    result = asdict(case) | {
        "start_up_seconds": round(steps[0]["began"], 1),
        "answers": workload.prompts_per_step * workload.group_size,
        **{name: [round(step[name], 3) for step in timed] for name in kept},
        **{name: [step.get(name) for step in timed] for name in counts},
    }
    if case.trainer == "grpo":
        import torch

        from arithmetic import peak_flops

        result["peak_flops"] = round(peak_flops(case.device, getattr(torch, case.precision)))
    Path(sys.argv[2]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
