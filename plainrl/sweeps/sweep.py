"""Run a script for every combination of some seeds and settings, on this machine or on Slurm.

    python -m tools.sweep --out runs/tau --seeds 1 2 3 --grid tau=0.7,0.9 -- iql.py --steps 20000

The script and its fixed flags follow the two hyphens. Run the same command again to skip what has finished and to
resume the rest.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import tyro
from tqdm import tqdm

from iql import MAY_CHANGE_ON_RESUME
from plainrl.errors import (
    TrainingError,
    UsageError,
    check_range,
    exit_codes,
    flag,
    optional_package,
    require,
    say,
    warn,
    write_line,
)
from plainrl.flags import parse_args
from plainrl.scripts import SCRIPTS
from plainrl.sweeps.grid import OWN_FLAGS, by_flag, configs, flag_words, meaning, name_part, read_grid, usual_name
from plainrl.sweeps.jobs import Job

NO_SCRIPT = "there is no script to run; end the command with two hyphens and the script: -- iql.py --steps 20000"
_MAX_RUNS = 10_000  # Also as many jobs as Slurm holds by default.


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


def find_script(word: str) -> Path:
    """A file, or the name of one of the six scripts wherever they are installed."""
    if (path := Path(os.path.expanduser(word))).is_file():
        return path.resolve()
    name = word.removesuffix(".py")
    require(name in SCRIPTS, f"{word} is not a script; after the -- give a file, or one of {', '.join(SCRIPTS)}.")
    return Path(str(SCRIPTS[name].__file__)).resolve()


def our_script(path: Path) -> ModuleType | None:
    return next((script for script in SCRIPTS.values() if path.samefile(str(script.__file__))), None)


def plan(args: Args, command: Sequence[str]) -> list[Job]:
    """Every run, one seed after another, so that a sweep that is cut short has seen each setting."""
    require(command, NO_SCRIPT)
    check_range(args, "(0, inf)", "jobs", "slurm_minutes")
    check_range(args, f"[1, {math.inf if args.slurm else max(256, os.cpu_count() or 1)}]", "threads")
    check_range(args, "[0, 4294967296)", "seeds", "slurm_gpus")
    require(args.seeds and len(set(args.seeds)) == len(args.seeds), "--seeds needs at least one seed, and each once.")
    script, fixed = find_script(command[0]), command[1:]
    grid, jobs = read_grid(list(itertools.chain(*args.grid)), fixed, our_script(script)), []
    count = len(args.seeds) * math.prod(map(len, grid.values()))
    require(count <= _MAX_RUNS, f"these are {count:,} runs, and a sweep takes {_MAX_RUNS:,}; vary less, or split it.")
    out = Path(os.path.expanduser(args.out)).resolve()
    for seed, *values in itertools.product(args.seeds, *grid.values()):
        choice = dict(zip(grid, values, strict=True)) | {"seed": str(seed)}
        name = "_".join([script.stem, *itertools.starmap(name_part, choice.items())])
        require(len(name) < 240, f"the folder name {name} is too long; vary fewer flags.")
        flags = (*fixed, *itertools.chain(*itertools.starmap(flag_words, choice.items())))
        jobs.append(Job(out, name, script, flags, args.threads, tuple(configs(flags))))
    require(len({job.name for job in jobs}) == len(jobs), "two values in --grid give one folder name; drop one.")
    return jobs


def first_fault(job: Job, script: ModuleType) -> str | None:
    """What the script will object to at once, if anything."""
    try:
        with mock.patch.object(sys, "argv", [job.script.name, *job.flags]):
            args = script.parse_args(script.Args, script.__doc__, script.ALIASES)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            script.prepare(replace(args, device="cpu"))  # A login node has no GPU.
    except script.UsageError as error:
        return " ".join(str(error).split())
    dataset = Path(getattr(args, "dataset", None) or "")
    missing = dataset.suffix in (".npz", ".h5", ".hdf5") and not dataset.exists()
    return f"{dataset} does not exist; check --dataset." if missing else None


def _check_unchanged(job: Job, script: ModuleType | None) -> None:
    if not (job._resumes() and (before := job.read("command"))):
        return
    old, new = (by_flag(words, script) for words in (shlex.split(before)[1:], job._words))
    for name in sorted(old.keys() | new.keys()):
        moves = name == "dataset" or (name == "config" and job.configs)  # It is what these hold that counts.
        free = moves or MAY_CHANGE_ON_RESUME.fullmatch(name.replace("-", "_"))
        where = " in the flags or the --config file" if "config" in old | new else ""
        problem = f"{job.folder} was started with another {flag(name)}{where}"
        same = old.get(name) == new.get(name) or meaning(old.get(name)) == meaning(new.get(name))
        require(free or same, f"{problem}; restore it, or choose another --out.")


def check_flags(jobs: Sequence[Job]) -> None:
    """Find a mistake now, and not after hours in a queue. A user's own script is left to check its own flags."""
    script = our_script(jobs[0].script)
    for job in jobs:
        _check_unchanged(job, script)
    settings = {job.name: job.name.rpartition("_seed=")[0] for job in jobs}  # One seed of each is enough to try.
    tried = {name: script and first_fault(job, script) for name, job in {settings[j.name]: j for j in jobs}.items()}
    faults = {name: str(tried[setting]) for name, setting in settings.items() if tried[setting]}
    require(len(faults) < len(jobs), next(iter(faults.values()), ""))
    for name, fault in faults.items():
        warn(f"{name} will fail: {fault}")
    now = hashlib.sha256(jobs[0].script.read_bytes()).hexdigest()[:16]
    if stale := sum(job._resumes() and job._script_checksum() not in (None, now) for job in jobs):
        problem = f"{jobs[0].script.name} has changed since {stale} of the runs were made, and these are kept"
        warn(f"{problem}. To run them with the new script, choose another --out.")


def _devices(jobs: Sequence[Job], args: Args) -> list[str]:
    """The runs' --device flags, each once. A GPU that is named must be there."""
    devices = sorted({"".join(by_flag(job._words, None).get("device", ["auto"])) for job in jobs})
    for index in map(int, re.findall(r"cuda:(\d+)", " ".join(devices))):
        if args.slurm:
            remedy = "Slurm numbers each job's GPUs from 0, so write --device cuda"
            require(not 0 < args.slurm_gpus <= index, f"--device cuda:{index} is beyond --slurm-gpus; {remedy}.")
        else:
            count = torch.cuda.device_count()
            require(index < count, f"--device cuda:{index} is not among the {count} GPUs here; choose another.")
    return [f"--device={device}" for device in devices]


def worker_environments(args: Args, flags: Sequence[str]) -> list[dict[str, str]]:
    """One set of environment variables for each run that may go at once, which gives it its threads and its GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    devices = set(re.findall(r"--device[ =](\S+)", " ".join(flags)))
    named = [device for device in devices if device.startswith("cuda:")]  # Hiding any GPU would renumber these.
    count = 0 if named or devices == {"cpu"} else torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"
    shared = os.environ | dict.fromkeys(names, str(args.threads))
    slots = range(min(args.jobs or len(named or gpus) or max(1, cores // args.threads), _MAX_RUNS))
    return [shared | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}) for slot in slots]


def run_here(jobs: Sequence[Job], environments: list[dict[str, str]]) -> Generator[tuple[list[Job], list[Job]]]:
    """Several times a second: the runs that are going, and those that have ended since."""
    waiting, elsewhere = list(jobs), set()
    going: dict[int, tuple[Job, subprocess.Popen]] = {}
    try:
        while waiting or going:
            for job in list(waiting):
                slot = next((slot for slot in range(len(environments)) if slot not in going), None)
                if slot is None:
                    break
                if process := job.start(env=environments[slot]):
                    going[slot] = job, process
                    waiting.remove(job)
                elif job not in elsewhere:
                    say(f"{job.name} is still going in another process; waiting for it.")
                    elsewhere.add(job)
            time.sleep(0.2)
            ended = [going.pop(slot) for slot in list(going) if going[slot][1].poll() is not None]
            for job, process in ended:
                job.record_exit(process.returncode)
            yield [job for job, _ in going.values()], [job for job, _ in ended]
    finally:
        for _, process in going.values():
            process.terminate()
        for job, process in going.values():  # Each finishes its step and saves.
            job.record_exit(process.wait())


def run_on_slurm(jobs: Sequence[Job], args: Args) -> Generator[tuple[list[Job], list[Job]]]:
    from submitit.core.utils import FailedJobError

    from plainrl.sweeps import slurm

    try:
        slurm.submit(jobs, args.jobs, args.slurm_minutes, args.slurm_gpus, _sbatch_settings(args))
    except ValueError as error:
        raise UsageError(f"{error}.") from error
    except (FailedJobError, subprocess.SubprocessError) as error:
        problem = getattr(error, "stderr", None) or error
        raise UsageError(f"Slurm refused: {problem}; check the cluster and the --slurm flags.") from error
    say(f"Slurm has the runs, and goes on if you stop watching. To cancel them: {slurm._cancel_command(jobs)}")
    yield from slurm.watch(jobs)


def sbatch_options(args: Args) -> list[str]:
    return list(itertools.chain(*args.slurm_options))


def _sbatch_settings(args: Args) -> dict[str, str | bool]:
    """The options under submitit's names, so that they replace its own."""
    pairs = (option.partition("=") for option in sbatch_options(args))
    return {key.lstrip("-").replace("-", "_"): os.path.expanduser(value) or True for key, _, value in pairs}


def check_slurm(args: Args) -> None:
    if not args.slurm:
        given = args.slurm_options or args.slurm_gpus or args.slurm_minutes != Args.slurm_minutes
        require(not given, "the --slurm-... flags need --slurm; add it, or drop them.")
        return
    optional_package("submitit", "submitit")
    require(shutil.which("sbatch") and shutil.which("srun"), "sbatch was not found; use --slurm on a login node.")
    for option in sbatch_options(args):  # Each becomes a line of a shell script.
        require(re.fullmatch(r"[\w-]+(=[^\r\n]+)?", option), f"cannot read the option {option!r}; write it as mem=8G.")
    require(not re.search(r"[%\\\r\n]", str(args.out.resolve())), "Slurm rewrites % and \\ in paths; rename --out.")
    from plainrl.sweeps.slurm import _cluster

    cluster = _cluster(_sbatch_settings(args))
    require(cluster != "all" and "," not in cluster, f"the sweep cannot watch the clusters {cluster}; name one.")


def show_progress(jobs: Sequence[Job], todo: Sequence[Job], events: Iterator[tuple[list[Job], list[Job]]]) -> None:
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
    """Run what has not finished, and return the runs that failed."""
    args = replace(args, out=Path(os.path.expanduser(args.out)))
    jobs = plan(args, command)
    check_flags(jobs)
    devices = _devices(jobs, args)
    check_slurm(args)
    try:
        (args.out / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {args.out} ({error.strerror}); choose another --out.") from error
    todo = [job for job in jobs if not job.finished()]
    say(f"{len(jobs)} runs in {args.out}, of which {len(jobs) - len(todo)} have finished")
    if todo:
        events = run_on_slurm(todo, args) if args.slurm else run_here(todo, worker_environments(args, devices))
        with closing(events):
            show_progress(jobs, todo, events)
    return [job for job in todo if not job.finished()]


def stop(number: int, _: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A dropped connection may send it twice.
    write_line(sys.stderr, "Stopping. Run the same command again to go on.")
    sys.exit(128 + number)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    with exit_codes():
        has_script = split < len(sys.argv) or {"-h", "--help"} & set(sys.argv)
        require(has_script, NO_SCRIPT)
        with mock.patch.object(sys, "argv", sys.argv[:split]):
            args = parse_args(Args, __doc__)
        previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        for number, handler in previous.items():
            if number != signal.SIGHUP or handler != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, stop)
        try:
            failed = sweep(args, sys.argv[split + 1 :])
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        for job in failed:
            write_line(sys.stderr, f"{job.name}: {job.last_words()}\n  Its log: {job.file('log')}")
            if args.slurm:
                write_line(sys.stderr, f"  Slurm's: {job.out}/logs/slurm/{job.read('slurm')}_0_log.out")
        if failed:
            raise TrainingError(f"{len(failed)} of the runs did not finish; mend the cause and run this again.")
        say(f"All finished. For curves and scores: python -m {__package__}.report {shlex.quote(str(args.out))}")


if __name__ == "__main__":
    main()
