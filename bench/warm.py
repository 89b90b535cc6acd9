"""Compiles, on every core, what `freqdg check` or a stage of the benchmark would compile one after another.

It only fills caches. `auto` times nothing here, since the other workers would spoil that.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from importlib import import_module

import torch

from bench.cases import op_cases
from bench.fresh import fresh_jobs
from freqdg.benchmark.peers import KERNELS, OURS, contenders
from freqdg.cli.kernels import trials
from freqdg.ops.record import Case
from freqdg.ops.verify import Comparer, Through
from freqdg.training.device import choose_device

_MOST_WORKERS = 12


def _compile(case: Case, name: str) -> None:
    device = choose_device(None)
    if name == OURS:  # its probe then keeps whether a kernel is right, and times nothing
        torch.use_deterministic_algorithms(True, warn_only=True)
        case(*case.inputs(device))
        return
    if name in KERNELS:
        Comparer.of(case.with_batch(2), device, in_float64=False).compare(Through(name, case))
        return
    # Launch settings that won on a shared GPU would handicap the peer in the real run.
    import_module("torch._inductor.config").autotune_local_cache = False  # type: ignore[attr-defined]
    (peer,), inputs = (c.function for c in contenders(case, device) if c.name == name), case.inputs(device)
    torch.autograd.grad(peer(*inputs), inputs, case.gradient(device))
    with torch.no_grad():
        peer(*inputs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.warm", description=__doc__)
    parser.add_argument("what", choices=["check", "headline", "others", "fresh"])
    parser.add_argument("--first", type=int, metavar="N", help="only the first N")
    parser.add_argument("--seconds", type=float, help="give up on what is left after this long")
    parser.add_argument("--seed", type=int, help="of the fresh shapes")
    parser.add_argument("--each", type=int, default=8, metavar="N", help="fresh shapes of each kind")
    args, device = parser.parse_args(), choose_device(None)
    jobs = list(trials(device))
    if args.what == "fresh":
        given = (job.args[0] for _, job in fresh_jobs(args.seed, args.each))  # type: ignore[attr-defined]
        jobs = [(case, OURS) for case in given if isinstance(case, Case)]
    elif args.what != "check":
        slow, cases = ("torch.compile", *KERNELS), op_cases(device)[args.what]
        jobs = [(case, c.name) for case in cases for c in contenders(case, device) if c.name in slow]
    jobs = jobs[: args.first]
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(_compile, case, name): f"{case.label} {case.dtype} {name}" for case, name in jobs}
        done, _ = wait(futures, args.seconds)
        for future, label in futures.items():
            print(f"{label}: {(future.exception() or 'compiled') if future in done else 'not reached'}", flush=True)
        for worker in multiprocessing.active_children():
            worker.kill()


if __name__ == "__main__":
    main()
