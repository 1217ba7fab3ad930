"""ROS bags of a small robot, as the rosbags library writes them."""

from pathlib import Path

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

START = 1_700_000_000


def write_bag(kind, messages):
    """`messages(types, header)` yields each message's topic, its time in seconds, and itself."""
    store = get_typestore(Stores.ROS1_NOETIC if kind == "ros1" else Stores.LATEST)
    types = {name.rpartition("/")[2]: each for name, each in store.types.items()}
    stamp = store.types["builtin_interfaces/msg/Time"](START, 0)
    header = types["Header"](**{"seq": 7} if kind == "ros1" else {}, stamp=stamp, frame_id="base")
    if kind == "ros1":
        writer = rosbag1.Writer(Path("robot.bag"))
    else:
        writer = rosbag2.Writer(Path("robot"), version=9, storage_plugin=rosbag2.StoragePlugin[kind.upper()])
    serialize = store.serialize_ros1 if kind == "ros1" else store.serialize_cdr
    connections = {}
    with writer:
        for topic, time, message in sorted(messages(types, header), key=lambda each: each[1]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
            writer.write(connections[topic], START * 10**9 + round(time * 1e9), serialize(message, message.__msgtype__))
    return Path("robot.bag" if kind == "ros1" else "robot")


def robot(types, header):
    """For 4 s. The elbow's position and the command's linear.x are the time of their message."""
    for tick in range(200):
        time = tick / 50
        order = 1 if tick % 2 else -1
        positions = np.array([time, -time][::order])
        message = types["JointState"](header, ["elbow", "wrist"][::order], positions, np.empty(0), np.empty(0))
        yield "/joint_states", time, message
        if tick % 5 == 0:
            yield "/joint_states", time, types["JointState"](header, ["claw"], np.ones(1), np.empty(0), np.empty(0))
            yield "/point", time, types["PointStamped"](header, types["Point"](1, 2, 3))
            yield "/camera", time, types["CompressedImage"](header, "png", np.zeros(500, np.uint8))
        if tick % 25 == 0:
            yield "/cmd_vel", time, types["Twist"](types["Vector3"](time, 0, 0), types["Vector3"](0, 0, 0.5))
