"""A sweep's runs on this machine."""

import os
import signal
import subprocess
import time
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress

from plainrl.errors import say
from plainrl.sweeps.jobs import Event, Job
from plainrl.training.signals import on_signals


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def worker_environments(at_once: int | None, threads: int, devices: Collection[str]) -> list[dict[str, str]]:
    """One set of environment variables for each run that may go at once, which gives it its threads and its GPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    named = [device for device in devices if device.startswith("cuda:")]  # Hiding any GPU would renumber these.
    count = 0 if named or set(devices) == {"cpu"} else gpu_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    names = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"
    shared = os.environ | dict.fromkeys(names, str(threads))
    slots = range(at_once or len(named or gpus) or max(1, cores // threads))
    return [shared | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}) for slot in slots]


def run(jobs: Sequence[Job], environments: list[dict[str, str]]) -> Generator[Event]:
    """Gives an event several times a second. Once it is closed, each run finishes its step and saves."""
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
            time.sleep(0.1)
            ended: list[Job] = []
            for job, process in [going.pop(slot) for slot in list(going) if going[slot][1].poll() is not None]:
                job.record_exit(process.returncode)
                lost_the_folder = process.returncode == 2 and job.locked()  # To one that was starting at that moment.
                (waiting if lost_the_folder else ended).append(job)
            yield [job for job, _ in going.values()], ended
    finally:
        stop(list(going.values()))


def stop(going: Sequence[tuple[Job, subprocess.Popen]]) -> None:
    """Let each run finish its step and save. If the sweep is stopped again meanwhile, so are they, and none is left."""
    try:
        for _, process in going:
            process.terminate()
        for job, process in going:
            job.record_exit(process.wait())
    except BaseException:
        with on_signals(lambda *_: None, signal.SIGINT, signal.SIGTERM):
            time.sleep(0.3)  # A script takes two signals that come together for one.
            for _, process in going:
                process.terminate()  # A run whose environment hangs now saves its last whole step.
            for _, process in going:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
                process.wait()
        raise
