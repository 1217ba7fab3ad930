"""Run a script for every combination of some seeds and settings, on this machine or on Slurm.

    python -m tools.sweep --out runs/tau --seeds 1 2 3 --grid tau=0.7,0.9 -- iql.py --steps 20000

The script and its fixed flags follow the two hyphens. Run the same command again to skip what has finished and to
resume the rest.
"""

from __future__ import annotations

import hashlib
import io
import itertools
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

from .common import (
    MAY_CHANGE_ON_RESUME,
    TrainingError,
    UsageError,
    check_range,
    flag,
    optional_package,
    parse_args,
    require,
    say,
    warn,
)
from .jobs import Job
from .scripts import SCRIPTS, exit_codes

NO_SCRIPT = "there is no script to run; end the command with two hyphens and the script: -- iql.py --steps 20000"
OWN_FLAGS = {
    "--seed": "use --seeds before the --",
    "--threads": "give it before the --",
    "--run-dir": "use --out before the --",
    "--resume": "just run the same sweep again",
}


@dataclass
class Args:
    out: Path  # The folder for the runs and their logs.
    seeds: tuple[int, ...] = (1, 2, 3)  # Each combination is run with each of these.
    # Flags to vary, as in tau=0.7,0.9 "hidden-sizes=64 64,256 256" normalize-returns=true,false.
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
    if Path(word).is_file():
        return Path(word).resolve()
    name = word.removesuffix(".py")
    require(name in SCRIPTS, f"{word} is not a script; after the -- give a file, or one of {', '.join(SCRIPTS)}.")
    return Path(str(SCRIPTS[name].__file__)).resolve()


def our_script(path: Path) -> ModuleType | None:
    return next((script for script in SCRIPTS.values() if path.samefile(str(script.__file__))), None)


def usual_name(name: str, script: ModuleType | None) -> str:
    """One spelling for all of a flag's."""
    aliases = script.ALIASES if script else {}
    return aliases.get(flag(name), flag(name))[2:].removeprefix("no-")


def by_flag(words: Sequence[str], script: ModuleType | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, *rest = word[2:].split("=", 1)
            values = found[usual_name(name, script)] = ["no"] if re.match("no[-_]", name) else rest
        else:
            values.append(word)
    return found


def read_grid(entries: Sequence[str], fixed: Sequence[str], script: ModuleType | None) -> dict[str, list[str]]:
    """The values of each varied flag, in the order of their names, which is that of the folders' names."""
    taken = set(by_flag(fixed, script))
    grid: dict[str, list[str]] = {}
    for entry in entries:
        key, _, text = entry.partition("=")
        key, values = key.lstrip("-").replace("_", "-"), [value.strip() for value in text.split(",")]
        require(re.fullmatch(r"[\w-]+", key) and all(values), f"cannot read --grid {entry}; write it as tau=0.7,0.9.")
        name = usual_name(key, script)
        require(name not in taken, f"{flag(name)} is given twice; give it once, in --grid.")
        require(len(set(values)) == len(values), f"--grid {entry} repeats a value; give each once.")
        grid[key] = values
        taken.add(name)
    for name, remedy in OWN_FLAGS.items():
        require(name[2:] not in taken, f"the sweep sets {name} itself; {remedy}.")
    return dict(sorted(grid.items()))


def flag_words(key: str, value: str) -> list[str]:
    if value.lower() in ("true", "false"):
        return [flag(key if value.lower() == "true" else f"no-{key}")]
    numbers = re.fullmatch(r"[-+\d.e\s]+", value)  # Several are one flag's list; other text stays whole.
    return [flag(key), *(value.split() if numbers else [value])]


def name_part(key: str, value: str) -> str:
    """Safe in a file name. A value that had to change gets a checksum, so that no two runs share a folder."""
    plain = re.sub(r"[^\w.+-]+", "-", value, flags=re.ASCII)[-30:]
    same = plain == value or plain.replace("-", " ") == value
    return f"{key}={plain}" + ("" if same else f"-{hashlib.sha256(os.fsencode(value)).hexdigest()[:6]}")


def plan(args: Args, command: Sequence[str]) -> list[Job]:
    """Every run, one seed after another, so that a sweep that is cut short has seen each setting."""
    require(command, NO_SCRIPT)
    check_range(args, "(0, inf)", "jobs", "threads", "slurm_minutes")
    check_range(args, "[0, 4294967296)", "seeds", "slurm_gpus")
    require(args.seeds and len(set(args.seeds)) == len(args.seeds), "--seeds needs at least one seed, and each once.")
    script, fixed = find_script(command[0]), command[1:]
    grid, jobs = read_grid(list(itertools.chain(*args.grid)), fixed, our_script(script)), []
    for seed, *values in itertools.product(args.seeds, *grid.values()):
        choice = dict(zip(grid, values, strict=True)) | {"seed": str(seed)}
        name = "_".join([script.stem, *itertools.starmap(name_part, choice.items())])
        require(len(name) < 240, f"the folder name {name} is too long; vary fewer flags.")
        flags = (*fixed, *itertools.chain(*itertools.starmap(flag_words, choice.items())))
        jobs.append(Job(args.out.resolve(), name, script, flags, args.threads))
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


def check_flags(jobs: Sequence[Job]) -> None:
    """Find a mistake now, and not after hours in a queue. A user's own script is left to check its own flags."""
    script = our_script(jobs[0].script)
    for job in jobs:
        if (job.folder / "args.json").exists() and (before := job.read("command")):
            old, new = (by_flag(words, script) for words in (shlex.split(before)[1:], job.flags))
            for name in old.keys() | new.keys():
                free = name == "dataset" or MAY_CHANGE_ON_RESUME.fullmatch(name.replace("-", "_"))
                problem = f"{job.folder} was started with another {flag(name)}"
                require(free or old.get(name) == new.get(name), f"{problem}; restore it, or choose another --out.")
    faults = {job.name: fault for job in jobs if script and (fault := first_fault(job, script))}
    require(len(faults) < len(jobs), next(iter(faults.values()), ""))
    for name, fault in faults.items():
        warn(f"{name} will fail: {fault}")


def worker_environments(args: Args, flags: Sequence[str]) -> list[dict[str, str]]:
    """One set of environment variables for each run that may go at once, which gives it its threads and its GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = 0 if re.search(r"--device[ =]cpu", " ".join(flags)) else torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"
    shared = os.environ | dict.fromkeys(names, str(args.threads))
    slots = range(args.jobs or len(gpus) or max(1, cores // args.threads))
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

    from . import slurm

    options = {key.lstrip("-"): value or True for key, _, value in (o.partition("=") for o in sbatch_options(args))}
    try:
        arrays = " ".join(slurm.submit(jobs, args.jobs, args.slurm_minutes, args.slurm_gpus, options))
    except ValueError as error:
        raise UsageError(f"{error}.") from error
    except (FailedJobError, subprocess.SubprocessError) as error:
        problem = getattr(error, "stderr", None) or error
        raise UsageError(f"Slurm refused: {problem}; check the cluster and the --slurm flags.") from error
    say(f"Slurm has the runs, and goes on if you stop watching. To cancel them: scancel {arrays}")
    yield from slurm.watch(jobs)


def sbatch_options(args: Args) -> list[str]:
    return list(itertools.chain(*args.slurm_options))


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
    jobs = plan(args, command)
    check_flags(jobs)
    check_slurm(args)
    try:
        (args.out / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {args.out} ({error.strerror}); choose another --out.") from error
    todo = [job for job in jobs if not job.finished()]
    say(f"{len(jobs)} runs in {args.out}, of which {len(jobs) - len(todo)} have finished")
    if todo:
        events = run_on_slurm(todo, args) if args.slurm else run_here(todo, worker_environments(args, command))
        with closing(events):
            show_progress(jobs, todo, events)
    return [job for job in todo if not job.finished()]


def stop(number: int, _: object) -> None:
    print("Stopping. Run the same command again to go on.", file=sys.stderr)
    sys.exit(128 + number)


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    with exit_codes():
        has_script = split < len(sys.argv) or {"-h", "--help"} & set(sys.argv)
        require(has_script, NO_SCRIPT)
        with mock.patch.object(sys, "argv", sys.argv[:split]):
            args = parse_args(Args, __doc__, {})
        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            failed = sweep(args, sys.argv[split + 1 :])
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        for job in failed:
            print(f"{job.name}: {job.last_words()}\n  Its log: {job.file('log')}", file=sys.stderr)
            if args.slurm:
                print(f"  Slurm's: {job.out}/logs/slurm/{job.read('slurm')}_0_log.out", file=sys.stderr)
        if failed:
            raise TrainingError(f"{len(failed)} of the runs did not finish; mend the cause and run this again.")
        say(f"All finished. For curves and scores: python -m {__package__}.report {shlex.quote(str(args.out))}")


if __name__ == "__main__":
    main()
