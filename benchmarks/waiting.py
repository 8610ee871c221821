"""What a slow tool adds to a step of 32 episodes: the same episodes, with and without the wait."""

import argparse
import functools
import time
from dataclasses import replace

from grpo.utils.allocator import tune_allocator

tune_allocator()  # before torch is imported

from grpo.records import episodes_of  # noqa: E402
from grpo.run.loop import sample_groups  # noqa: E402
from trainers import Case, add_hardware_options, load_grpo, resolve_precision  # noqa: E402
from workloads import WORKLOADS  # noqa: E402


def main() -> None:
    parser, workload = argparse.ArgumentParser(description=__doc__), WORKLOADS["tools"]
    add_hardware_options(parser, workload.model)
    options, pause, sampling = parser.parse_args(), 0.0, []

    def slow(tool):
        return functools.wraps(tool)(lambda **given: time.sleep(pause) or tool(**given))

    workload = replace(workload, prompts_per_step=4, tools=tuple(map(slow, workload.tools)))
    case = Case("grpo", "tools", options.model, options.device, resolve_precision(options))
    setup = load_grpo(case, workload)
    advance = setup.path.sampler.advance

    def timed_advance():
        start, turns = time.perf_counter(), advance()
        sampling.append(time.perf_counter() - start)
        return turns

    setup.path.sampler.advance = timed_advance
    for pause in (0.0, 1.0, 0.0, 1.0):
        sampling.clear()
        setup.stopwatch.start_step()
        start = time.perf_counter()
        episodes = episodes_of(sample_groups(setup, 1, 0).groups)
        seconds, turns = time.perf_counter() - start, [len(e.turns) for e in episodes]
        print(
            f"tools of {pause:g} s: {seconds:.1f} s, of which {seconds - sum(sampling):.1f} "
            f"outside the sampler; {len(sampling)} waves; {turns.count(3)} with three turns"
        )


if __name__ == "__main__":
    main()
