"""A sweep's runs as Slurm job arrays, through submitit."""

from __future__ import annotations

import getpass
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import submitit

from plainrl.sweeps.jobs import Job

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
            warned += [True] if _in_grace_time() else []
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


def _ask(cluster: str, program: str, *words: str) -> str:
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def _in_grace_time() -> bool:
    """Whether this job was chosen for pre-emption and still runs. If it just ended now, it would count as failed."""
    with suppress(subprocess.SubprocessError):
        answer = _ask(
            "", "squeue", "--noheader", f"--jobs={submitit.JobEnvironment().job_id}", "--Format=State,PreemptTime"
        )
        return bool(re.search(r"RUNNING\s+(?!N/A|None)\S", answer))
    return False


def queue(cluster: str = "") -> dict[str, str]:
    """The state of each of this user's jobs that has not ended. Unlike sacct, this needs no accounting database."""
    listing = _ask(cluster, "squeue", "--all", "--array", "--noheader", "--format=%i %T", "--user", getpass.getuser())
    return dict(line.split() for line in listing.splitlines() if line.strip() and not line.startswith("CLUSTER:"))


def _states(jobs: Sequence[Job]) -> dict[Job, str]:
    """Of those runs that are in the queue of the cluster that they were sent to."""
    sent = {job: (job.read("cluster") or "", number) for job in jobs if (number := job.read("slurm"))}
    queues = {cluster: queue(cluster) for cluster in {cluster for cluster, _ in sent.values()}}
    return {job: queues[cluster][number] for job, (cluster, number) in sent.items() if number in queues[cluster]}


def _cluster(options: dict[str, Any]) -> str:
    """Where sbatch will send the jobs, or nothing for this cluster. Its variables override a script's options."""
    variables = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return str(variables or options.get("clusters") or options.get("cluster") or "")


def _largest_array(cluster: str) -> int:
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", _ask(cluster, "scontrol", "show", "config"))
    return max(1, min(map(int, limits), default=1000))  # submitit sends a single job without an array.


def _array(job: Job) -> str:
    return str(job.read("slurm")).split("_")[0]


def _cancel_command(jobs: Sequence[Job]) -> str:
    arrays: dict[str, set[str]] = {}
    for job in jobs:
        cluster = job.read("cluster")
        arrays.setdefault(f"scancel --clusters={cluster}" if cluster else "scancel", set()).add(_array(job))
    return "; ".join(" ".join([command, *sorted(numbers)]) for command, numbers in arrays.items())


def submit(jobs: Sequence[Job], at_once: int | None, minutes: int, gpus: int, options: dict[str, Any]) -> list[str]:
    """Submit the runs that are not in the queue already. Returns the ids of the arrays that hold them all."""
    waiting, cluster = _states(jobs), _cluster(options)
    for job in waiting:
        if job.read("command") != job.command:
            raise ValueError(f"{job.name} is queued with other flags, as job {job.read('slurm')}; wait, or scancel it")
    new, size = [job for job in jobs if job not in waiting], _largest_array(cluster)
    for start in range(0, len(new), size):
        part = new[start : start + size]
        # Slurm limits each array by itself, so only one after another keeps them all within --jobs.
        order = {"dependency": f"afterany:{_array(new[start - 1])}"} if start and at_once else {}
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
            additional_parameters={"requeue": True} | options | order,
        )
        for job in part:
            job.file("command").write_text(job.command)
            job.note("Handed to Slurm, and not started yet.")
        for job, submitted in zip(part, executor.submit_array([Task(job) for job in part]), strict=True):
            job.file("cluster").write_text(cluster)
            job.file("slurm").write_text(submitted.job_id)
    return sorted({_array(job) for job in jobs})


def watch(jobs: Sequence[Job]) -> Iterator[tuple[list[Job], list[Job]]]:
    """Every few seconds: the runs that are going, and those that have left the queue since."""
    left, warned = list(jobs), False
    while left:
        time.sleep(5)
        try:
            states = _states(left)
        except subprocess.SubprocessError as error:  # A busy controller says nothing about the jobs.
            if not warned:
                print(f"Warning: {error} Trying again every few seconds.", file=sys.stderr)
            warned = True
            continue
        ended = [job for job in left if job not in states]
        left = [job for job in left if job in states]
        yield [job for job in left if states[job] == "RUNNING"], ended
