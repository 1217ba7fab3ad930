"""How plainrl convert's CPU time and memory grow with a bag and with a join, and what its checks cost."""

import io
import tempfile
import time
import tracemalloc
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from plainrl.data.convert import Args, convert


def motion(rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Observations that follow from the actions before them."""
    action = np.random.default_rng(0).normal(size=(rows, size)).astype(np.float32)
    return np.sin(0.05 * (action.cumsum(0) - action)), action


def write_bag(path: Path, minutes: int) -> None:
    """Seven joints at 100 Hz, and their commands at 20 Hz."""
    store = get_typestore(Stores.LATEST)
    kind = "sensor_msgs/msg/JointState"
    header = store.types["std_msgs/msg/Header"](store.types["builtin_interfaces/msg/Time"](0, 0), "")
    names = [f"joint{number}" for number in range(7)]
    obs, action = motion(6000 * minutes, 7)
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        state, command = (writer.add_connection(topic, kind, typestore=store) for topic in ("/state", "/command"))
        for row in range(len(obs)):
            for connection, values in [(state, obs), (command, action)][: 1 + (row % 5 == 0)]:
                message = store.types[kind](header, names, values[row].astype(float), np.empty(0), np.empty(0))
                writer.write(connection, row * 10**7, store.serialize_cdr(message, kind))


def write_tables(path: Path, minutes: int) -> None:
    """The same signals, as a table for each."""
    path.mkdir()
    obs, action = motion(6000 * minutes, 7)
    for name, values, every in ("state", obs, 1), ("command", action, 5):
        table = pd.DataFrame(values).add_prefix("joint").assign(time=np.arange(len(obs)) / 100)
        table[::every].to_csv(path / f"{name}.csv", index=False)


def cpu_seconds(source: Path, **flags: Any) -> float:
    """The least of three conversions."""
    times = []
    for _ in range(3):
        start = time.process_time()
        with redirect_stdout(io.StringIO()):
            convert(Args(str(source), source.with_name("out.npz"), overwrite=True, **flags))
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    join: dict[str, Any] = {"obs": ("state",), "action": ("command",), "reward": "none", "rate": 20}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, write in ("bag", write_bag), ("tables", write_tables):
            for minutes in 10, 100:
                source = folder / f"{kind}{minutes}"
                write(source, minutes)
                seconds = cpu_seconds(source, **join)
                tracemalloc.start()
                with redirect_stdout(io.StringIO()):
                    convert(Args(str(source), folder / "out.npz", overwrite=True, **join))
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                print(f"{kind}, {minutes} minutes: {seconds:.2f} s, {peak / 1e6:.0f} MB", flush=True)
        obs, action = motion(2_000_000, 17)
        flags = {"terminals": np.zeros(len(obs), bool), "timeouts": np.arange(len(obs)) % 1000 == 999}
        np.savez(folder / "log.npz", observations=obs, actions=action[:, :6], rewards=obs[:, 0], **flags)
        checked = cpu_seconds(folder / "log.npz")
        trusted = cpu_seconds(folder / "log.npz", trust_rows=True)
        print(f"2M rows: {checked:.2f} s with the checks, {trusted:.2f} s with --trust-rows")


if __name__ == "__main__":
    main()
