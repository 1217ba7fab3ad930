"""A Franka arm that must pick up a cube and lift it 15 cm, and the log of its operators.

The action is a target position for each of seven joints and two fingers. The observation is their
positions, and the cube's position and orientation. Lifting the cube pays 10 and ends the episode,
and every step has a small cost. The operators succeed in about half of their episodes.
"""

import numpy as np
from torch import Tensor

from .rollouts import Arrays, Policy, as_log, roll_out

TIME_LIMIT = 100
LOW = np.array([-2.9, -1.76, -2.9, -3.07, -2.9, -0.02, -2.9, 0, 0])
HIGH = np.array([2.9, 1.76, 2.9, -0.07, 2.9, 3.75, 2.9, 0.04, 0.04])
HOME = np.array([0, -0.3, 0, -2.2, 0, 1.9, 0.8])
OPEN = 0.04  # A finger's position when the gripper is open, and also the cube's width.
TABLE = 0.02  # The height of the cube's centre at rest, in metres.
LIFTED = 0.17

# Each link's length, offset and twist, in the modified Denavit-Hartenberg convention.
LENGTHS = [0, 0, 0, 0.0825, -0.0825, 0, 0.088]
OFFSETS = [0.333, 0, 0.316, 0, 0.384, 0, 0]
TWISTS = np.pi / 2 * np.array([0, -1, 1, 1, -1, 1, 1])
HAND = 0.21  # From the last joint to the point between the fingertips.

ACTION_NAMES = [f"joint_{number}" for number in range(1, 8)] + ["left_finger", "right_finger"]
CUBE_NAMES = ["cube_x", "cube_y", "cube_z", "cube_qx", "cube_qy", "cube_qz", "cube_qw"]


def kinematics(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From [arms, 7] angles, the fingertips' position [arms, 3] and its Jacobian [arms, 3, 7]."""
    rotation = np.tile(np.eye(3), (len(angles), 1, 1))
    origin = np.zeros((len(angles), 3))
    joints = []
    for angle, length, offset, twist in zip(angles.T, LENGTHS, OFFSETS, TWISTS, strict=True):
        origin = origin + length * rotation[..., 0]
        rotation = rotation @ turn(np.array([twist]), 1, 2) @ turn(angle, 0, 1)
        axis = rotation[..., 2]
        origin = origin + offset * axis
        joints.append((axis, origin))
    tip = origin + HAND * axis
    return tip, np.stack([np.cross(axis, tip - origin) for axis, origin in joints], axis=-1)


def turn(angle: np.ndarray, first: int, second: int) -> np.ndarray:
    """For each angle, the matrix that turns the first axis towards the second."""
    matrix = np.tile(np.eye(3), (len(angle), 1, 1))
    matrix[:, first, first] = matrix[:, second, second] = np.cos(angle)
    matrix[:, second, first] = np.sin(angle)
    matrix[:, first, second] = -np.sin(angle)
    return matrix


class Franka:
    """Several arms side by side, each with its own cube."""

    def __init__(self, count: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.angles = self.rng.normal(HOME, 0.08, (count, 7))
        self.fingers = np.full((count, 2), OPEN)
        x = self.rng.uniform(0.4, 0.6, count)
        y = self.rng.uniform(-0.15, 0.15, count)
        self.cube = np.column_stack([x, y, np.full(count, TABLE)])
        half_yaw = self.rng.uniform(-0.5, 0.5, count) / 2
        self.orientation = np.zeros((count, 4))
        self.orientation[:, 2] = np.sin(half_yaw)
        self.orientation[:, 3] = np.cos(half_yaw)
        self.held = np.zeros(count, bool)

    def observe(self) -> np.ndarray:
        return np.hstack([self.angles, self.fingers, self.cube, self.orientation], dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target = action.clip(LOW, HIGH)
        old_tip, _ = kinematics(self.angles)
        was_open = self.fingers.sum(1) > OPEN
        self.angles += np.clip(0.6 * (target[:, :7] - self.angles), -0.08, 0.08)
        self.angles += self.rng.normal(0, 5e-4, self.angles.shape)
        self.fingers += np.clip(target[:, 7:] - self.fingers, -0.012, 0.012)

        tip, _ = kinematics(self.angles)
        width = self.fingers.sum(1)
        in_reach = np.linalg.norm(tip - self.cube, axis=1) < 0.025
        grasps = was_open & (width <= OPEN) & in_reach
        self.cube[self.held] += (tip - old_tip)[self.held]
        self.held = np.where(self.held, width <= OPEN + 1e-4, grasps)
        self.fingers[self.held] = OPEN / 2
        height = np.where(self.held, self.cube[:, 2].clip(min=TABLE), TABLE)
        self.cube[:, 2] = height

        lifted = height > LIFTED
        distance = np.linalg.norm(tip - self.cube, axis=1)
        cost = distance + 0.2 * ~self.held + (LIFTED - height).clip(min=0)
        return 10 * lifted - cost, lifted


def operators(arms: Franka, seed: int) -> Policy:
    """One for each arm: a quarter are experts, and the others are slower, shakier and aim off."""
    rng = np.random.default_rng([seed, 1])
    skill = rng.choice(3, (len(arms.cube), 1), p=[0.25, 0.4, 0.35])
    speed = np.array([0.03, 0.018, 0.012])[skill]
    shake = np.array([0.005, 0.015, 0.03])[skill]
    miss = rng.normal(0, np.array([0.003, 0.016, 0.04])[skill], arms.cube.shape)

    def act(obs: Tensor) -> np.ndarray:
        tip, jacobian = kinematics(arms.angles)
        way = arms.cube + miss - tip
        closing = arms.held | (np.linalg.norm(way, axis=1) < 0.015)
        way[arms.held] = [0, 0, 0.1]
        way *= speed / np.linalg.norm(way, axis=1, keepdims=True).clip(min=speed)

        # Damped least squares moves the fingertips, and the spare joints drift towards home.
        inverse = jacobian.mT @ np.linalg.inv(jacobian @ jacobian.mT + 1e-3 * np.eye(3))
        homeward = 0.05 * (HOME - arms.angles)[..., None]
        move = inverse @ (way[..., None] - jacobian @ homeward) + homeward
        angles = rng.normal(arms.angles + move[..., 0], shake)
        finger = np.where(closing, 0, OPEN)
        return np.column_stack([angles, finger, finger]).clip(LOW, HIGH)

    return act


def record(episodes: int = 300, seed: int = 0) -> Arrays:
    """The operators' log."""
    arms = Franka(episodes, seed)
    steps = roll_out(arms, operators(arms, seed), TIME_LIMIT)
    return as_log(steps, ACTION_NAMES + CUBE_NAMES, [f"{name}_target" for name in ACTION_NAMES])


def success_rate(policy: Policy, episodes: int = 300, seed: int = 999) -> float:
    """The share of episodes in which a policy lifts the cube. It maps [batch, 16] to [batch, 9]."""
    steps = roll_out(Franka(episodes, seed), policy, TIME_LIMIT)
    return float(steps.terminated.any(1).mean())
