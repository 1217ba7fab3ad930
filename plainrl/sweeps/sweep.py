"""Run a script for every combination of some seeds and settings, on this machine or on Slurm.

    plainrl sweep --out runs/tau --seeds 1 2 3 --grid tau=0.7,0.9 -- iql --steps 20000

The script and its fixed flags follow the two hyphens. Run the same command again to skip what has finished and to
resume the rest.
"""

import itertools
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import tyro
from tqdm import tqdm

from plainrl import flags
from plainrl.errors import TrainingError, UsageError, check_range, optional_package, require, say, write_line
from plainrl.files import at_home
from plainrl.sweeps import local
from plainrl.sweeps.grid import by_flag
from plainrl.sweeps.jobs import Event, Job
from plainrl.sweeps.planning import check_flags, plan
from plainrl.training.signals import HANG_UP, on_signals

NO_SCRIPT = "there is no script to run; end the command with two hyphens and the script: -- iql --steps 20000"


@dataclass
class Args:
    out: Path  # The folder for the runs and their logs.
    seeds: tuple[int, ...] = (1, 2, 3)  # Each combination is run with each of these.
    # Flags to vary, as in tau=0.7,0.9 "hidden-sizes=[64,64],[256,256]" normalize-returns=true,false.
    grid: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)
    jobs: int | None = None  # Runs at once. By default one per GPU, or as many as the cores allow; on Slurm, all.
    threads: int = 1  # CPU threads of each run.
    slurm: bool = False  # Submit the runs as a Slurm job array.
    slurm_minutes: int = 240  # Time limit of a job. A run that needs longer saves, requeues and resumes.
    slurm_gpus: int = 0  # GPUs of each job.
    # Other options of sbatch, as in partition=long mem=8G.
    slurm_options: tyro.conf.UseAppendAction[list[list[str]]] = field(default_factory=list)


def runner(args: Args, jobs: Sequence[Job]) -> Callable[[Sequence[Job]], Generator[Event]]:
    """What runs the jobs, here or on Slurm. A GPU that they name must be there."""
    devices = {"".join(by_flag(job.words, {}).get("device", ["auto"])) for job in jobs}
    last = max(map(int, re.findall(r"cuda:(\d+)", " ".join(devices))), default=-1)
    if args.slurm:
        remedy = "Slurm numbers each job's GPUs from 0, so write --device cuda"
        require(not 0 < args.slurm_gpus <= last, f"--device cuda:{last} is beyond --slurm-gpus; {remedy}.")
        optional_package("submitit", "submitit")
        from plainrl.sweeps import slurm

        options = slurm.sbatch_settings(list(itertools.chain(*args.slurm_options)), args.out)
        return partial(slurm.run, at_once=args.jobs, minutes=args.slurm_minutes, gpus=args.slurm_gpus, options=options)
    given = args.slurm_options or args.slurm_gpus or args.slurm_minutes != Args.slurm_minutes
    require(not given, "the --slurm-... flags need --slurm; add it, or drop them.")
    if last >= 0:
        count = local.gpu_count()
        require(last < count, f"--device cuda:{last} is not among the {count} GPUs here; choose another.")
    at_once = args.jobs and min(args.jobs, len(jobs))
    return partial(local.run, environments=local.worker_environments(at_once, args.threads, devices))


def show_progress(jobs: Sequence[Job], todo: Sequence[Job], events: Iterator[Event]) -> None:
    """One bar for the whole sweep, and a line for each run that ends."""
    over, failed = len(jobs) - len(todo), 0
    layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=len(jobs), initial=over, bar_format=layout, smoothing=0, miniters=0, disable=None) as bar:
        for going, ended in events:
            for job in ended:
                over, failed = over + 1, failed + (not job.finished())
                outcome = "finished" if job.finished() else f"FAILED: {job.last_words()}"
                say(f"[{over}/{len(jobs)}] {job.name} {outcome}")
            if not bar.disable:
                bar.set_postfix_str(f"{over - failed}/{len(jobs)} finished, {len(going)} going, {failed} failed", False)
                bar.update(min(len(jobs), over + sum(job.progress() for job in going)) - bar.n)


def sweep(args: Args, command: Sequence[str]) -> list[Job]:
    """Run what has not finished, and return the runs that failed. `command` is the script and its fixed flags."""
    require(command, NO_SCRIPT)
    check_range(args, "(0, inf)", "jobs", "slurm_minutes")
    check_range(args, f"[1, {math.inf if args.slurm else max(256, os.cpu_count() or 1)}]", "threads")
    check_range(args, "[0, 4294967296)", "seeds", "slurm_gpus")
    require(args.seeds and len(set(args.seeds)) == len(args.seeds), "--seeds needs at least one seed, and each once.")
    args = at_home(args, "out")
    jobs = plan(args.out, args.seeds, list(itertools.chain(*args.grid)), args.threads, command)
    check_flags(jobs)
    run = runner(args, jobs)
    try:
        (args.out / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {args.out} ({error.strerror}); choose another --out.") from error
    todo = [job for job in jobs if not job.finished()]
    say(f"{len(jobs)} runs in {args.out}, of which {len(jobs) - len(todo)} have finished")
    if todo:
        with closing(run(todo)) as events:
            show_progress(jobs, todo, events)
    return [job for job in todo if not job.finished()]


def stop(number: int, _: object) -> None:
    for each in HANG_UP:  # A dropped connection may send it twice.
        signal.signal(each, signal.SIG_IGN)
    write_line(sys.stderr, "Stopping. Run the same command again to go on.")
    sys.exit(128 + number)


def main(words: Sequence[str]) -> None:
    split = words.index("--") if "--" in words else len(words)
    require(split < len(words) or {"-h", "--help"} & set(words), NO_SCRIPT)
    args = flags.parse_args(Args, __doc__, words[:split])
    with on_signals(stop, signal.SIGINT, signal.SIGTERM, *HANG_UP):
        failed = sweep(args, words[split + 1 :])
    for job in failed:
        write_line(sys.stderr, f"{job.name}: {job.last_words()}\n  Its log: {job.file('log')}")
        if args.slurm:
            write_line(sys.stderr, f"  Slurm's: {job.out}/logs/slurm/{job.read('slurm')}_0_log.out")
    if failed:
        raise TrainingError(f"{len(failed)} of the runs did not finish; fix the cause and run this again.")
    say(f"All finished. For curves and scores: {flags.command('report', args.out)}")
