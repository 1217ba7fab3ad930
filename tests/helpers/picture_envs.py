"""Environments with pictures, masks and batched implementations. Use them as picture_envs:Name-v0."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Dot(gym.Env):
    """Pays for naming the half of the picture that a dot lies in. Each step draws a new one, on a noisy ground.

    With `members`, a number near 1,000 says whether to name the other half. With `late`, the frame before counts.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    action_space = Discrete(2)

    def __init__(self, shape=(8, 10, 3), dtype="uint8", members=False, late=False, render_mode=None):
        self.picture = Box(0, 255 if dtype == "uint8" else 1, tuple(shape), dtype)
        self.members, self.late, self.render_mode = members, late, render_mode
        others = {"camera": self.picture, "angle": Box(990, 1010, (1,)), "mission": Text(5)}
        self.observation_space = Dict(others) if members else self.picture

    def observe(self):
        rng, high = self.np_random, self.picture.high.max()
        self.before, self.side, self.flip = self.side, rng.integers(2), self.members and rng.integers(2)
        self.frame = (rng.random(self.picture.shape) * high / 8).astype(self.picture.dtype)
        planes = self.frame if self.frame.ndim == 2 or self.frame.shape[0] > 4 else np.moveaxis(self.frame, 0, -1)
        row, half = rng.integers(len(planes) - 2), planes.shape[1] // 2
        column = self.side * half + rng.integers(half - 2)
        planes[row : row + 3, column : column + 3] = high
        members = {"camera": self.frame, "angle": np.float32([1000.25 + 0.5 * self.flip]), "mission": "go"}
        return members if self.members else self.frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = 0
        obs = self.observe()
        self.before = self.side
        return obs, {}

    def step(self, action):
        reward = float(action == (self.before if self.late else self.side) ^ self.flip)
        return self.observe(), reward, False, False, {}

    def render(self):
        return self.frame


class Doors(gym.Env):
    """Pays the action's id, so the best is the highest legal one. An illegal action raises."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, counts=(4,), stuck_at=None, mask=None):
        self.counts, self.stuck_at, self.given = counts, stuck_at, mask
        self.action_space = Discrete(counts[0]) if len(counts) == 1 else MultiDiscrete(counts)

    def observe(self):
        self.masks = [np.int8(self.np_random.permutation(count) < (count + 1) // 2) for count in self.counts]
        mask = self.masks[0] * (self.t != self.stuck_at) if len(self.counts) == 1 else tuple(self.masks)
        return np.float32([0]), {"action_mask": mask if self.given is None else self.given}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert all(mask[each] for mask, each in zip(self.masks, np.ravel(action), strict=True)), "illegal"
        self.t += 1
        obs, info = self.observe()
        return obs, float(np.sum(action)), False, False, info


class Switches(gym.Env):
    """Observes two ids, and pays for each switch that tells whether its id is the highest."""

    observation_space, action_space = MultiDiscrete([2, 3], start=[1, -1]), MultiBinary(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ids = self.np_random.integers([1, -1], [3, 2])
        return self.ids, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = np.mean(action == (self.ids == [2, 1]))
        return self.reset()[0], reward, False, False, {}


class Counter(gym.Env):
    """Observes its step. It is cut off after `limit` steps, or with `ends` terminates there."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, limit=3, ends=False):
        self.limit, self.ends = limit, ends

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.limit
        return np.float32([self.t]), 1.0, over and self.ends, over and not self.ends, {}


def counters(mode, num_envs, uneven=False):
    makers = [lambda i=i: Counter(2, True) if uneven and i else Counter() for i in range(num_envs)]
    return SyncVectorEnv(makers, autoreset_mode=mode)


gym.register("Dot-v0", Dot, max_episode_steps=10)
gym.register("Switches-v0", Switches, max_episode_steps=10)
for mode in AutoresetMode:  # These exist only as batches.
    gym.register(f"{mode.value}-v0", vector_entry_point=lambda mode=mode, **options: counters(mode, **options))
gym.register(
    "Doors-v0",
    Doors,
    max_episode_steps=10,
    vector_entry_point=lambda num_envs, max_episode_steps: gym.make_vec(
        "Doors-v0", num_envs, "sync", {"autoreset_mode": AutoresetMode.SAME_STEP}
    ),
)


def record(rows, **options):
    """A log of random play in Dot. Members are joined as a policy takes them, the picture first."""

    def flat(obs):
        return np.append(obs["camera"], obs["angle"]) if isinstance(obs, dict) else obs

    env, log = gym.make("Dot-v0", **options), []
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=rows):
        following, reward, terminated, truncated, _ = env.step(action)
        log.append((flat(obs), action, reward, flat(following), terminated, truncated))
        obs = env.reset()[0] if truncated else following
    names = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"
    arrays = dict(zip(names, map(np.array, zip(*log, strict=True)), strict=True))
    if options.get("members"):  # The package makes such a note when it has put the members in order.
        arrays["plainrl"] = np.array('{"observations": []}')
    return arrays
