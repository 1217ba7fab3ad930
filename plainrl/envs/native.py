"""PPO's rollouts from an environment's own batched implementation, in arrays or in torch tensors.

All of Gymnasium's autoreset modes work, and so does a batch that resets within the step and keeps no final observation.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from plainrl.envs.batches import Batch
from plainrl.envs.masks import checked_masks, find_mask
from plainrl.envs.spaces import choices_of, leaves
from plainrl.envs.views import Settings, parts_seen, stacked_rows
from plainrl.errors import TrainingError, require, warn


class NativeEnvs:
    """What ppo.train takes as envs=. No pair of observations that it keeps spans a reset."""

    ended = False  # The script asks this only for --single-env.

    def __init__(self, batch: Batch, settings: Settings) -> None:
        self.batch = batch
        self.count = batch.num_envs
        self.seed = settings["seed"]
        self.choices = choices_of(batch.single_action_space)
        self.parts = parts_seen(leaves(batch.single_observation_space), settings, sum(self.choices))
        in_bytes = all(part.get("dtype") in ("bool", "uint8") for part in self.parts if part["key"] != "action_mask")
        self.dtype = np.uint8 if in_bytes else np.float32
        self.starts = 0  # Each resuming starts other episodes.
        self.started = False
        self.finished: list[tuple[float, int]] = []
        self.real: list[np.ndarray] = []  # For each step of this rollout, the environments that did not just reset.

    def members(self, obs: Any, info: Mapping[str, Any], ended: np.ndarray) -> dict[str, Any]:
        if self.parts[-1]["key"] != "action_mask":
            return leaves(obs)
        masks = checked_masks(find_mask(self.batch.env, obs, info), self.choices, ended, self.lengths)
        return leaves(obs) | {"action_mask": masks}

    def rows(self, members: Mapping[str, Any], fresh: np.ndarray | None = None) -> np.ndarray:
        """A stack of frames goes on from the last rows, except where `fresh`; by default, everywhere is."""
        rows = stacked_rows(members, self.parts, self.count, None, self.dtype)
        if fresh is None or "frames" not in self.parts[0]:
            return rows
        return np.where(fresh[:, None], rows, stacked_rows(members, self.parts, self.count, self.obs, self.dtype))

    def observe(self) -> np.ndarray:
        if not self.started:
            self.returns = np.zeros(self.count)
            self.lengths = np.zeros(self.count, int)
            self.resetting = np.zeros(self.count, bool)  # Those whose next step only starts an episode.
            seed = int(np.random.SeedSequence([self.seed, self.starts]).generate_state(1)[0] >> 2)
            obs, info = self.batch.reset(seed=seed)
            self.obs: np.ndarray = self.rows(self.members(obs, info, self.resetting))
            self.mode = self.batch.autoreset_mode()
            self.started = True
        return self.obs

    def step(self, actions: np.ndarray) -> tuple:
        """The next observation from before any reset, the reward, both end flags and the batch's info."""
        if np.isnan(actions).any():
            raise TrainingError("an observation or an action is NaN")
        obs, reward, terminated, truncated, info = self.batch.step(actions)
        real = ~self.resetting
        self.real.append(real)
        terminated = real & np.asarray(terminated, bool)
        truncated = real & np.asarray(truncated, bool)
        ended = terminated | truncated
        reward = np.where(real, reward, 0.0)
        self.returns += reward
        self.lengths += real

        members = self.members(obs, info, ended)
        has_reset = self.mode is AutoresetMode.SAME_STEP and ended.any()
        if has_reset and "final_obs" in info:
            members = with_final_obs(members, info, ended)
        next_obs = self.rows(members, self.resetting)
        if has_reset and "final_obs" not in info:  # A time limit bootstraps from the last observation before it.
            next_obs = np.where(ended[:, None], self.obs, next_obs)
        self.obs = next_obs
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        if ended.any():
            self.end_episodes(ended, truncated, obs, info)
        return next_obs, reward, terminated, truncated, info

    def end_episodes(self, ended: np.ndarray, truncated: np.ndarray, obs: Any, info: Mapping[str, Any]) -> None:
        if self.mode is AutoresetMode.SAME_STEP and self.finished:
            is_stuck = (truncated & (self.lengths == 1)).any() and self.finished[-1][1] > 1
            require(not is_stuck, "the batch does not reset its episodes; wrap it so that it does.")
        self.finished += zip(self.returns[ended].tolist(), self.lengths[ended].tolist(), strict=True)
        self.returns[ended] = 0.0
        self.lengths[ended] = 0
        if self.mode is AutoresetMode.NEXT_STEP:
            problem = "the batch resets in the same step; set its metadata['autoreset_mode'] to SAME_STEP."
            require("final_obs" not in info and "final_observation" not in info, problem)
            return
        if self.mode is AutoresetMode.DISABLED:
            obs, info = self.batch.reset(options={"reset_mask": ended})
        self.obs = np.where(ended[:, None], self.rows(self.members(obs, info, ~ended)), self.obs)

    def steps(self, count: int) -> Iterator[int]:
        """Where a reset takes a step of its own, the batch plays on until each environment has enough real ones."""
        self.real = []
        self.wanted = count
        while count > 0:
            yield from range(count)
            count = self.wanted - np.sum(self.real, axis=0).min()

    def stack(self, rows: list[tuple]) -> list[np.ndarray]:
        """A rollout's rows as columns of [steps, environments, ...], without the steps that only reset."""
        real_first = np.argsort(~np.array(self.real), axis=0, kind="stable")
        kept = (real_first[: self.wanted], np.arange(self.count))
        return [np.array(column)[kept] for column in zip(*rows, strict=True)]

    def pop_episodes(self) -> list[tuple[float, int]]:
        """The return and length of each episode that ended since the last call."""
        finished = self.finished
        self.finished = []
        return finished

    def state_dict(self) -> dict[str, Any]:
        return {"starts": self.starts, "finished": list(self.finished)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        warn("a native batch cannot be replayed, so new episodes start: the run goes on, not bit for bit.")
        self.starts = state["starts"] + 1
        self.started = False
        self.finished = list(state["finished"])

    def close(self) -> None:
        self.batch.close()


def with_final_obs(members: Mapping[str, Any], info: Mapping[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """A batch that resets in the same step shows the next episodes' first observations, and keeps the last aside."""
    members = {key: np.array(member) for key, member in members.items()}
    for index in np.flatnonzero(ended):
        for key, member in leaves(info["final_obs"][index]).items():
            members[key][index] = member
    return members
