"""Open the vLLM engine for a job: refuse what it cannot serve, start any servers, and connect."""

import math
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from grpo.config.settings import Config
from grpo.core.loss import SURROGATES
from grpo.core.objective import Objective
from grpo.errors import UserError, describe
from grpo.inference.vllm import launch
from grpo.inference.vllm.engine import VllmEngine
from grpo.inference.vllm.launch import VllmProcess
from grpo.inference.vllm.server import Server
from grpo.models import lora
from grpo.models.policy import PolicyModel
from grpo.models.quantization import is_quantised
from grpo.rollout.loading import openenv_address
from grpo.run.job import Task
from grpo.storage.schema import ENGINE, ENGINE_LOGS
from grpo.utils import aio
from grpo.utils.display import Display
from grpo.utils.distributed import World

MAX_EPISODES_AHEAD = 1024  # in one process, since each has a worker
CONNECT_SECONDS = 10.0
USE_LOCAL = "Use --engine local."


def require_usable(config: Config, task: Task, world: World) -> None:
    """All that can be known before the model loads."""
    if any(row.images for row in task.rows + task.held_out):
        raise UserError(f"Images do not work with vLLM as the engine. {USE_LOCAL}")
    if config.base_precision == "nf4":
        raise UserError(f"--base-precision nf4 does not work with vLLM as the engine. {USE_LOCAL}")
    is_cut = bool(task.rows) and (config.top_k or config.top_p < 1)
    if is_cut and (part := _sums_the_gap(task.method.objective)):
        raise UserError(
            f"With --top-k or --top-p, vLLM's log-probabilities are over the tokens that are left, "
            f"and {part} would take that for an unlikely answer. Leave those two out. {USE_LOCAL}"
        )
    if task.harness and config.max_staleness and task.rows:
        groups = -(-config.prompts_per_step // world.size) * (1 + config.max_staleness)
        if (count := groups * config.group_size) > MAX_EPISODES_AHEAD:
            raise UserError(
                f"A process would play {count} episodes at once, and the limit is "
                f"{MAX_EPISODES_AHEAD}. Lower --max-staleness or --prompts-per-step."
            )
        is_local = config.environment and openenv_address(config.environment) is None
        if is_local and not task.harness.workers.isolated:
            raise UserError(
                "--max-staleness needs --tool-isolation process for an --environment: on threads, "
                "rewards would disturb the random state from which a group's episodes start."
            )
    if not config.engine_url:
        launch.find_vllm()
    for url in config.engine_url:
        parts = urlsplit(url)
        address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        try:
            socket.create_connection(address, CONNECT_SECONDS).close()
        except OSError as error:
            raise UserError(
                f"No vLLM server answers at {url} ({describe(error)}). Start it and wait until its "
                "/health answers, or correct --engine-url, or pass --engine local."
            ) from None


def _sums_the_gap(objective: Objective) -> str | None:
    """The setting that judges a whole answer by the sampler's log-probabilities, if any does."""
    if objective.correction.startswith("sequence"):
        return f"correction = {objective.correction!r}"
    if objective.correction.startswith("token") and SURROGATES[objective.surrogate].corrects_itself:
        return f"the surrogate {objective.surrogate}"
    return "off_policy_threshold" if math.isfinite(objective.off_policy_threshold) else None


def trainers_share(config: Config, device: torch.device) -> float:
    """Of the device's memory. A server that the run starts may have to share it."""
    shares = config.engine == "vllm" and not config.engine_url and device.type == "cuda"
    return 1 - launch.SHARED_GPU if shares and torch.cuda.device_count() == 1 else 1


@contextmanager
def opened(
    config: Config,
    policy: PolicyModel,
    tokenizer: Any,
    longest: int | None,
    run: Path | None,
    world: World,
    display: Display,
) -> Iterator[VllmEngine]:
    """`longest` is None where tools may add any number of tokens. All ranks enter it together."""
    _require_servable(policy)
    first, ranks = world.machine()
    # Servers that we start listen on the loopback interface, so each machine has its own.
    is_owner = world.rank == (0 if config.engine_url else first)
    with ExitStack() as cleanup:
        _allow_many_connections()
        folder = cleanup.enter_context(_scratch(config, run, world.rank)) if is_owner else None
        urls, key, processes = config.engine_url, os.environ.get("VLLM_API_KEY"), []
        if not urls:
            key, logs = launch.new_api_key(), run / ENGINE_LOGS if run else folder
            servers = _placed(config, policy, ranks, cleanup) if folder else []
            for number, (placing, environment) in enumerate(servers):
                assert logs
                logs.mkdir(parents=True, exist_ok=True)
                arguments = [*_arguments(config, policy, longest), *placing, *config.engine_arg]
                process = VllmProcess(arguments, environment, key, logs / f"{first}-{number}.log")
                processes.append(cleanup.enter_context(closing(process)))
            urls, key = world.gather(([process.url for process in processes], key))[first]
        engine = VllmEngine(
            policy, tokenizer, world, folder, config.engine_timeout, config.max_staleness
        )
        cleanup.callback(lambda: aio.run(engine.close()))

        def connect() -> None:
            aio.run(engine.connect(world.rotated(urls), key, processes))

        with display.working("Starting vLLM" if processes else "Connecting to vLLM"):
            world.all_gather(lambda: connect() if is_owner else None)
            world.all_gather(lambda: None if is_owner else connect())
        for server in engine.servers:
            if policy.adapter and not server.began_with(policy.published.source):
                raise _another_base(server, policy)
            if longest and server.served.max_length < longest:
                raise UserError(
                    f"A prompt and its answer may have {longest} tokens, and {server.url} takes "
                    f"{server.served.max_length}. Raise its --max-model-len, or lower "
                    "--max-new-tokens."
                )
        display.note(f"Sampling with vLLM at {', '.join(urls)}.")
        yield engine


def _require_servable(policy: PolicyModel) -> None:
    if is_quantised(policy.model):
        raise UserError(f"A quantised model does not work with vLLM as the engine. {USE_LOCAL}")
    if policy.adapter and (feature := lora.beyond_plain(policy.adapter)):
        raise UserError(f"This adapter has {feature}, which vLLM would leave out. {USE_LOCAL}")
    if policy.adapter and (rank := policy.adapter.active_peft_config.r) > launch.LORA_RANKS[-1]:
        raise UserError(f"vLLM takes no adapter of rank {rank}. Lower --lora-rank. {USE_LOCAL}")


def _another_base(server: Server, policy: PolicyModel) -> UserError:
    """It gets only the adapter, and a fine-tuned base could hide in the rounding."""
    source = policy.published.source
    assert source
    return UserError(
        f"{server.url} does not sample from this run's model: it serves {server.served.root}, and "
        f"the adapter is for {source.public_name}. Start it with that. If they are the same "
        f"weights, start it with --served-model-name {source.public_name}."
    )


def _arguments(config: Config, policy: PolicyModel, longest: int | None) -> list[str]:
    if not (source := policy.published.source):
        raise UserError(
            "--engine vllm starts a server from the model's folder, and this model object has "
            "none. Save it with its tokenizer, and pass the folder."
        )
    arguments = [source.name, "--dtype", str(policy.dtype).removeprefix("torch.")]
    arguments += ["--max-model-len", str(longest or "auto")]
    arguments += ["--trust-remote-code"] * config.trust_remote_code
    if settings := policy.adapter and policy.adapter.active_peft_config:
        arguments += launch.lora_arguments(settings.r, 1 + config.max_staleness)
    return arguments


def _placed(
    config: Config, policy: PolicyModel, ranks: int, cleanup: ExitStack
) -> list[tuple[list[str], dict[str, str]]]:
    """(arguments, environment) for each server on this machine, where `ranks` processes train."""
    if trainers_share(config, policy.device) < 1:
        return [(["--gpu-memory-utilization", str(launch.SHARED_GPU)], {})]
    if policy.device.type == "cuda":
        groups = launch.gpu_groups(launch.free_gpus(ranks), config.engine_arg)
        return [([], {"CUDA_VISIBLE_DEVICES": ",".join(group)}) for group in groups]
    threads = torch.get_num_threads()
    if config.max_staleness and threads > 1:  # both work at once, and must not share cores
        cleanup.callback(torch.set_num_threads, threads)
        torch.set_num_threads(threads - threads // 2)
        threads //= 2
    return [launch.cpu_settings(threads * ranks)]


@contextmanager
def _scratch(config: Config, run: Path | None, rank: int) -> Iterator[Path]:
    """In a run directory it has a fixed name, so that a resume clears what a kill has left."""
    if run and not config.engine_dir:
        folder = run / ENGINE / str(rank)
    else:
        folder = Path(config.engine_dir or tempfile.gettempdir(), f"grpo-{launch.new_api_key()}")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Check --engine-dir.") from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if run:
            with suppress(OSError):  # another machine's weights may still be there
                (run / ENGINE).rmdir()


def _allow_many_connections() -> None:
    """Each request has one, and the usual limit on open files is 1,024."""
    with suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
