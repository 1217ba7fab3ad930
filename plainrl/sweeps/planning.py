"""Which runs a sweep has, and the mistakes in them that can be found before any starts."""

import itertools
import math
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from plainrl import scripts
from plainrl.errors import UsageError, flag, require, warn
from plainrl.flags import program
from plainrl.runs.stored import FORMAT_VERSION
from plainrl.sweeps.grid import by_flag, configs, flag_words, meaning, name_part, read_grid
from plainrl.sweeps.jobs import Job, checksum_of_data
from plainrl.training import arguments, resuming

MAX_RUNS = 10_000  # Also as many jobs as Slurm holds by default.


def find_script(word: str) -> Path:
    """A file, or the name of a stock script or recipe."""
    if (path := Path(os.path.expanduser(word))).is_file():
        return path.resolve()
    name, names = word.removesuffix(".py").replace("-", "_"), ", ".join(scripts.STOCK)
    require(name in scripts.STOCK, f"{word} is not a script; after the -- give a file, or one of {names}.")
    return scripts.path(name)


def is_stock(script: Path) -> bool:
    return script.stem in scripts.STOCK and script == scripts.path(script.stem)


def starter(script: Path) -> tuple[str, ...]:
    """The stock scripts and their copies start through the package. Any other program starts by itself."""
    if is_stock(script):
        return *program(), script.stem.replace("_", "-")
    if re.search(rb"^FORMAT_VERSION = %d\b" % FORMAT_VERSION, script.read_bytes(), re.MULTILINE):
        return *program(), "train", str(script)
    return sys.executable, str(script)


def aliases_of(script: Path) -> Mapping[str, str]:
    return arguments.aliases(scripts.load(script.stem)) if is_stock(script) else {}


def plan(out: Path, seeds: Sequence[int], varied: Sequence[str], threads: int, command: Sequence[str]) -> list[Job]:
    """Every run, one seed after another, so that a sweep that is cut short has seen each setting."""
    script, fixed = find_script(command[0]), command[1:]
    grid, start, jobs = read_grid(varied, fixed, aliases_of(script)), starter(script), []
    count = len(seeds) * math.prod(map(len, grid.values()))
    require(count <= MAX_RUNS, f"these are {count:,} runs, and a sweep takes {MAX_RUNS:,}; vary less, or split it.")
    checksums: dict[str, str] = {}
    for seed, *values in itertools.product(seeds, *grid.values()):
        choice = dict(zip(grid, values, strict=True)) | {"seed": str(seed)}
        name = "_".join([script.stem, *itertools.starmap(name_part, choice.items())])
        require(len(name) < 240, f"the folder name {name} is too long; vary fewer flags.")
        flags = (*fixed, *itertools.chain(*itertools.starmap(flag_words, choice.items())))
        job = Job(out.resolve(), name, script, start, flags, threads, tuple(configs(flags)))
        if job.dataset not in checksums:
            checksums[job.dataset] = checksum_of_data(job.dataset)
        jobs.append(replace(job, data=checksums[job.dataset]))
    require(len({job.name for job in jobs}) == len(jobs), "two values in --grid give one folder name; drop one.")
    return jobs


def first_fault(job: Job) -> str | None:
    """What a stock script will object to at once, if anything. A user's own is left to check its flags itself."""
    if not is_stock(job.script):
        return None
    script = scripts.load(job.script.stem)
    try:
        _, args = arguments.parse(script, job.flags)
    except UsageError as error:
        return " ".join(str(error).split())
    dataset = Path(getattr(args, "dataset", None) or "")
    missing = dataset.suffix in (".npz", ".h5", ".hdf5") and not dataset.exists()
    return f"{dataset} does not exist; check --dataset." if missing else None


def check_unchanged(job: Job, aliases: Mapping[str, str]) -> None:
    if not (job.resumes() and (before := job.read("command"))):
        return
    same_data = not job.data or job.read("data") in (None, job.data)
    require(same_data, f"{job.folder} was trained on other data; restore the dataset, or choose another --out.")
    old, new = (by_flag(words, aliases) for words in (shlex.split(before)[1:], job.words))
    for name in sorted(old.keys() | new.keys()):
        moves = name == "dataset" or (name == "config" and job.configs)  # It is what these hold that counts.
        free = moves or name.replace("-", "_") in resuming.may_change()
        where = " in the flags or the --config file" if "config" in old | new else ""
        problem = f"{job.folder} was started with another {flag(name)}{where}"
        same = old.get(name) == new.get(name) or meaning(old.get(name)) == meaning(new.get(name))
        require(free or same, f"{problem}; restore it, or choose another --out.")


def check_flags(jobs: Sequence[Job]) -> None:
    """Find a mistake now, and not after hours in a queue."""
    script, aliases = jobs[0].script, aliases_of(jobs[0].script)
    for job in jobs:
        check_unchanged(job, aliases)
    settings = {job.name: job.name.rpartition("_seed=")[0] for job in jobs}  # One seed of each is enough to try.
    tried = {name: first_fault(job) for name, job in {settings[job.name]: job for job in jobs}.items()}
    faults = {name: str(tried[setting]) for name, setting in settings.items() if tried[setting]}
    require(len(faults) < len(jobs), next(iter(faults.values()), ""))
    for name, fault in faults.items():
        warn(f"{name} will fail: {fault}")
    files = [script, scripts.path(scripts.FOR_PIXELS.get(script.stem, ""))]
    current = [scripts.checksum(file.read_bytes()) for file in files if file.is_file()]
    stale = sum(job.resumes() and job.script_checksum() not in (None, *current) for job in jobs)
    if stale:
        problem = f"{script.name} has changed since {stale} of the runs were made, and these are kept"
        warn(f"{problem}. To run them with the new script, choose another --out.")
