"""What a slow tool adds to a step of 32 episodes: the same episodes, with and without the wait."""

import argparse
import functools
import time
from dataclasses import replace
from types import SimpleNamespace

from grpo.utils.process import tune_allocator

tune_allocator()  # before torch is imported

from grpo.records import episodes_of  # noqa: E402
from grpo.run.loop import Trainer  # noqa: E402
from trainers import Case, add_hardware_options, load_grpo, resolve_precision  # noqa: E402
from workloads import WORKLOADS  # noqa: E402


def main() -> None:
    parser, workload = argparse.ArgumentParser(description=__doc__), WORKLOADS["tools"]
    add_hardware_options(parser, workload.model)
    options, pause, computing = parser.parse_args(), 0.0, []

    def slow(tool):
        return functools.wraps(tool)(lambda **given: time.sleep(pause) or tool(**given))

    workload = replace(workload, prompts_per_step=4, tools=tuple(map(slow, workload.tools)))
    case = Case("grpo", "tools", options.model, options.device, resolve_precision(options))
    setup = load_grpo(case, workload)
    trainer, runner = Trainer(setup), setup.collector.engine.runner

    def timed(work):
        start, result = time.perf_counter(), work()
        computing.append(time.perf_counter() - start)
        return result

    def timed_begin():
        decoding = timed(runner.begin)
        return SimpleNamespace(add=decoding.add, step=lambda: timed(decoding.step))

    setup.collector.engine.runner = SimpleNamespace(begin=timed_begin)
    for pause in (0.0, 1.0, 0.0, 1.0):
        computing.clear()
        start = time.perf_counter()
        with trainer.sampling():
            episodes = episodes_of(trainer.sample_groups().groups)
        seconds, turns = time.perf_counter() - start, [len(e.turns) for e in episodes]
        print(
            f"tools of {pause:g} s: {seconds:.1f} s, of which {seconds - sum(computing):.1f} with "
            f"the model idle; {len(computing) - 1} passes; {turns.count(3)} with three turns"
        )


if __name__ == "__main__":
    main()
