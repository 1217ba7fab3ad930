"""ROS 1 and ROS 2 bags, through the rosbags library, as a series in time for each number."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from plainrl.data.archive import damage_reported
from plainrl.data.names import natural_order, reaches_into
from plainrl.errors import UsageError, require, say

SUFFIXES = (".bag", ".mcap", ".db3")
JOINT_STATE = "sensor_msgs/msg/JointState"
JOINT_FIELDS = ("position", "velocity", "effort")


def matches(path: Path) -> bool:
    if path.is_dir():
        return (path / "metadata.yaml").is_file() and any(map(matches, path.iterdir()))
    return path.suffix in SUFFIXES and path.is_file()


def read_signals(path: Path, patterns: list[str]) -> dict[str, tuple[Any, Any]]:
    """The times and values of each TOPIC.FIELD of the topics that the patterns name.

    A message's time is when it was recorded, which is when a policy could have seen it.
    """
    try:
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore
    except ImportError as error:
        raise UsageError("this needs the rosbags package; run: pip install rosbags") from error

    signals: dict[str, tuple[array, array]] = defaultdict(lambda: (array("d"), array("d")))
    standard = get_typestore(Stores.LATEST)  # Older ROS 2 bags do not define their types.
    with damage_reported(path), AnyReader([path], default_typestore=standard) as bag:
        for name, topic in bag.topics.items():
            rate = 1e9 * topic.msgcount / max(bag.duration, 1)
            say(f"{name}: {topic.msgtype}, {topic.msgcount:,} messages, {rate:.3g} a second")
        remedy = "choose from the topics above with --obs and --action, and give a --rate such as 10"
        chosen = [each for each in bag.connections if reaches_into(patterns, each.topic)]
        require(chosen, f"{path} is a ROS bag; {remedy}.")
        for each in chosen:
            problem = f"{path} does not define {each.msgtype}, the type of {each.topic}"
            remedy = "rewrite it with `ros2 bag convert` from Jazzy on, where that type is installed"
            require(each.msgtype in bag.typestore.fielddefs, f"{problem}; {remedy}.")
        for each, nanoseconds, content in tqdm(bag.messages(chosen), leave=False, disable=None):
            for name, value in numbers(each.topic, bag.deserialize(content, each.msgtype)):
                times, values = signals[name]
                times.append((nanoseconds - bag.start_time) / 1e9)
                values.append(value)
        joints = tuple(f"{each.topic}." for each in chosen if each.msgtype == JOINT_STATE)
    of_joints = sorted((name for name in signals if name.startswith(joints)), key=natural_order)
    of_joints.sort(key=lambda name: JOINT_FIELDS.index(name.split(".")[1]))
    return {name: signals[name] for name in [*of_joints, *signals]}


def numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A message's numbers by their paths, without headers, constants, text and raw bytes."""
    if isinstance(value, int | float):
        yield name, value
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype != np.uint8):
        for index, member in enumerate(value if isinstance(value, list) else value.tolist()):
            yield from numbers(f"{name}.{index}", member)
    elif getattr(value, "__msgtype__", "") == JOINT_STATE:
        for kind in JOINT_FIELDS:  # Publishers list the joints in any order.
            for joint, number in zip(value.name, getattr(value, kind), strict=False):
                yield f"{name}.{kind}.{joint}", number
    elif is_dataclass(value):
        for field in fields(value):
            if field.default is MISSING and field.name not in ("header", "stamp", "layout"):
                yield from numbers(f"{name}.{field.name}", getattr(value, field.name))
