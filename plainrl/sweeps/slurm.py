"""A sweep's runs as Slurm job arrays, through submitit."""

import getpass
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from plainrl.errors import UsageError, require, say, warn
from plainrl.files import PACKAGE
from plainrl.flags import program
from plainrl.sweeps.jobs import Event, Job

MAX_TIMEOUTS = 100  # Per run. A time limit too short for even one step would otherwise requeue it for ever.


@dataclass
class Task:
    """What runs on the node. When Slurm warns of the end, it lets the script save, and has submitit requeue it."""

    job: Job

    def __call__(self) -> None:
        warning, warned = getattr(signal, f"SIG{submitit.JobEnvironment.USR_SIG}"), []
        requeue: Any = signal.signal(warning, lambda *_: warned.append(True))
        # Slurm warns every process of the job, and that signal would end the script unsaved.
        while not (process := self.job.start(preexec_fn=partial(signal.signal, warning, signal.SIG_IGN))):
            time.sleep(1)
        while process.poll() is None:
            if warned:
                process.terminate()
            time.sleep(0.2)
        self.job.record_exit(process.returncode)
        if process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM) and not warned:
            # By default pre-emption sends only SIGTERM, as scancel does. On some clusters the warning follows it.
            warned += [True] if in_grace_time() else []
            wait_until(lambda: warned, seconds=60)
        if warned and process.returncode:
            requeue(warning, None)
        if process.returncode:
            raise RuntimeError(f"the run exited with {process.returncode}; see {self.job.file('log')}")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """The same task again: the run folder holds all its state."""
        return submitit.helpers.DelayedSubmission(self)


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)


def ask(cluster: str, tool: str, *words: str) -> str:
    command = [tool, *([f"--clusters={cluster}"] if cluster else []), *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def in_grace_time() -> bool:
    """Whether this job was chosen for pre-emption and still runs. If it just ended now, it would count as failed."""
    with suppress(subprocess.SubprocessError):
        answer = ask(
            "", "squeue", "--noheader", f"--jobs={submitit.JobEnvironment().job_id}", "--Format=State,PreemptTime"
        )
        return bool(re.search(r"RUNNING\s+(?!N/A|None)\S", answer))
    return False


def queue(cluster: str = "") -> dict[str, str]:
    """The state of each of this user's jobs that has not ended. Unlike sacct, this needs no accounting database."""
    listing = ask(cluster, "squeue", "--all", "--array", "--noheader", "--format=%i %T", "--user", getpass.getuser())
    return dict(line.split() for line in listing.splitlines() if line.strip() and not line.startswith("CLUSTER:"))


def queued(jobs: Sequence[Job]) -> dict[Job, str]:
    """Of those runs that are in the queue of the cluster that they were sent to."""
    sent = {job: (job.read("cluster") or "", number) for job in jobs if (number := job.read("slurm"))}
    queues = {cluster: queue(cluster) for cluster in {cluster for cluster, _ in sent.values()}}
    return {job: queues[cluster][number] for job, (cluster, number) in sent.items() if number in queues[cluster]}


def chosen_cluster(options: dict[str, Any]) -> str:
    """Where sbatch will send the jobs, or nothing for this cluster. Its variables override a script's options."""
    variables = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return str(variables or options.get("clusters") or options.get("cluster") or "")


def largest_array(cluster: str) -> int:
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", ask(cluster, "scontrol", "show", "config"))
    return max(1, min(map(int, limits), default=1000))  # submitit sends a single job without an array.


def array_of(job: Job) -> str:
    return str(job.read("slurm")).split("_")[0]


def cancel_command(jobs: Sequence[Job]) -> str:
    arrays: dict[str, set[str]] = {}
    for job in jobs:
        cluster = job.read("cluster")
        arrays.setdefault(f"scancel --clusters={cluster}" if cluster else "scancel", set()).add(array_of(job))
    return "; ".join(" ".join([command, *sorted(numbers)]) for command, numbers in arrays.items())


def submit(jobs: Sequence[Job], at_once: int | None, minutes: int, gpus: int, options: dict[str, Any]) -> None:
    """Submit the runs that are not in the queue already."""
    waiting, cluster = queued(jobs), chosen_cluster(options)
    for job in waiting:
        problem = f"{job.name} is queued with other flags, as job {job.read('slurm')}"
        require(job.read("command") == job.command, f"{problem}; wait, or scancel it.")
    new, size = [job for job in jobs if job not in waiting], largest_array(cluster)
    elsewhere = program()[-1] == str(PACKAGE)  # In a clone that is not installed, and is not the working folder.
    setup = [f"export PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{shlex.quote(str(PACKAGE.parent))}"] if elsewhere else []
    for start in range(0, len(new), size):
        part = new[start : start + size]
        # Slurm limits each array by itself, so only one after another keeps them all within --jobs.
        order = {"dependency": f"afterany:{array_of(new[start - 1])}"} if start and at_once else {}
        executor = submitit.SlurmExecutor(part[0].out / "logs" / "slurm", max_num_timeout=MAX_TIMEOUTS)
        executor.update_parameters(
            job_name="plainrl",
            time=minutes,
            signal_delay_s=min(120, 15 * minutes),
            cpus_per_task=part[0].threads,
            # In some versions srun does not inherit this from sbatch.
            srun_args=[f"--cpus-per-task={options.get('cpus_per_task', part[0].threads)}"],
            gres=f"gpu:{gpus}" if gpus else None,
            array_parallelism=at_once or len(part),
            stderr_to_stdout=True,
            setup=setup,
            additional_parameters={"requeue": True} | options | order,
        )
        for job in part:
            job.file("command").write_text(job.command)
            job.note("Handed to Slurm, and not started yet.")
        for job, submitted in zip(part, executor.submit_array([Task(job) for job in part]), strict=True):
            job.file("cluster").write_text(cluster)
            job.file("slurm").write_text(submitted.job_id)


def watch(jobs: Sequence[Job]) -> Generator[Event]:
    """Every few seconds: the runs that are going, and those that have left the queue since."""
    left, warned = list(jobs), False
    while left:
        time.sleep(5)
        try:
            states = queued(left)
        except subprocess.SubprocessError as error:  # A busy controller says nothing about the jobs.
            if not warned:
                warn(f"{error} Trying again every few seconds.")
            warned = True
            continue
        ended = [job for job in left if job not in states]
        left = [job for job in left if job in states]
        yield [job for job in left if states[job] == "RUNNING"], ended


def sbatch_settings(options: Sequence[str], out: Path) -> dict[str, Any]:
    """The user's options, checked, and under submitit's names so that they replace its own."""
    require(shutil.which("sbatch") and shutil.which("srun"), "sbatch was not found; use --slurm on a login node.")
    require(not re.search(r"[%\\\r\n]", str(out.resolve())), "Slurm rewrites % and \\ in paths; rename --out.")
    settings: dict[str, Any] = {}
    for option in options:  # Each becomes a line of a shell script.
        require(re.fullmatch(r"[\w-]+(=[^\r\n]+)?", option), f"cannot read the option {option!r}; write it as mem=8G.")
        key, _, value = option.partition("=")
        settings[key.lstrip("-").replace("-", "_")] = os.path.expanduser(value) or True
    cluster = chosen_cluster(settings)
    require(cluster != "all" and "," not in cluster, f"the sweep cannot watch the clusters {cluster}; name one.")
    return settings


def run(jobs: Sequence[Job], at_once: int | None, minutes: int, gpus: int, options: dict[str, Any]) -> Generator[Event]:
    try:
        submit(jobs, at_once, minutes, gpus, options)
    except ValueError as error:
        raise UsageError(f"{error}; check --slurm-options.") from error
    except (FailedJobError, subprocess.SubprocessError) as error:
        problem = getattr(error, "stderr", None) or error
        raise UsageError(f"Slurm refused: {problem}; check the cluster and the --slurm flags.") from error
    say(f"Slurm has the runs, and goes on if you stop watching. To cancel them: {cancel_command(jobs)}")
    yield from watch(jobs)
