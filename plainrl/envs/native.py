"""PPO's rollouts from an environment's own batched implementation, in any of Gymnasium's autoreset modes."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from plainrl.envs.masks import checked_masks, find_mask
from plainrl.envs.spaces import Spaces, action_limits, leaves
from plainrl.envs.views import Settings, parts_seen, stacked_rows
from plainrl.errors import TrainingError, fault, require, warn

Act = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # Rows in; the policy's own actions and the batch's out.


class NativeEnvs:
    """What ppo.train takes as envs=. No pair of observations that it gives spans a reset."""

    def __init__(self, batch: gym.vector.VectorEnv, settings: Settings) -> None:
        self.batch, self.count, self.seed = batch, batch.num_envs, settings["seed"]
        actions = batch.single_action_space
        self.action_type = actions.dtype, (self.count, *(actions.shape or ()))
        self.choices = Spaces([], *action_limits(actions), not isinstance(actions, gym.spaces.Box)).choices
        self.parts = parts_seen(leaves(batch.single_observation_space), settings, sum(self.choices))
        in_bytes = all(part.get("dtype") in ("bool", "uint8") for part in self.parts if part["key"] != "action_mask")
        self.dtype = np.uint8 if in_bytes else np.float32
        self.mode = AutoresetMode(batch.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if "autoreset_mode" not in batch.metadata:
            warn("taking it that the batch resets on the step after an end; if not, set metadata['autoreset_mode'].")
        self.starts, self.started = 0, False  # Each resuming starts other episodes.
        self.finished: list[tuple[float, int]] = []

    def ask(self, name: str, *given: Any, **named: Any) -> Any:
        try:
            return getattr(self.batch, name)(*given, **named)
        except Exception as error:
            raise TrainingError(f"the environment's {name} failed ({fault(error)}); mend it.") from error

    def members(self, obs: Any, info: Mapping[str, Any], ended: np.ndarray) -> dict[str, Any]:
        if self.parts[-1]["key"] != "action_mask":
            return leaves(obs)
        masks = checked_masks(find_mask(self.batch, obs, info), self.choices, ended, self.lengths)
        return leaves(obs) | {"action_mask": masks}

    def rows(self, members: Mapping[str, Any], fresh: np.ndarray | None = None) -> np.ndarray:
        """A stack of frames goes on from the last rows, except where `fresh`; by default, everywhere is."""
        rows = stacked_rows(members, self.parts, self.count, None, self.dtype)
        if fresh is None or "frames" not in self.parts[0]:
            return rows
        return np.where(fresh[:, None], rows, stacked_rows(members, self.parts, self.count, self.obs, self.dtype))

    def start(self) -> None:
        self.returns, self.lengths = np.zeros(self.count), np.zeros(self.count, int)
        self.resetting = np.zeros(self.count, bool)  # Those whose next step only starts an episode.
        seed = int(np.random.SeedSequence([self.seed, self.starts]).generate_state(1)[0] >> 2)
        obs, info = self.ask("reset", seed=seed)
        self.obs: np.ndarray = self.rows(self.members(obs, info, self.resetting))
        self.started = True

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """The reward, the true next observation and both end flags. Afterwards `obs` is what to act on."""
        dtype, shape = self.action_type
        if np.isnan(actions).any():
            raise TrainingError("an observation or an action is NaN; check the environment, or lower --lr.")
        obs, reward, terminated, truncated, info = self.ask("step", actions.astype(dtype).reshape(shape))
        real = ~self.resetting
        terminated, truncated = real & np.asarray(terminated, bool), real & np.asarray(truncated, bool)
        reward, ended = np.where(real, reward, 0.0), terminated | truncated
        self.returns += reward
        self.lengths += real
        members, any_ended = self.members(obs, info, ended), ended.any()
        if any_ended and self.mode is AutoresetMode.SAME_STEP:
            members = with_final_obs(members, info, ended)
        self.obs = next_obs = self.rows(members, self.resetting)
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        if any_ended:
            self.end_episodes(ended, obs, info)
        return reward, next_obs, terminated, truncated

    def end_episodes(self, ended: np.ndarray, obs: Any, info: Mapping[str, Any]) -> None:
        self.finished += zip(self.returns[ended].tolist(), self.lengths[ended].tolist(), strict=True)
        self.returns[ended], self.lengths[ended] = 0.0, 0
        if self.mode is AutoresetMode.NEXT_STEP:
            problem = "the batch resets in the same step; set its metadata['autoreset_mode'] to SAME_STEP."
            require("final_obs" not in info and "final_observation" not in info, problem)
            return
        if self.mode is AutoresetMode.DISABLED:
            obs, info = self.ask("reset", options={"reset_mask": ended})
        self.obs = np.where(ended[:, None], self.rows(self.members(obs, info, ~ended)), self.obs)

    def play(self, act: Act, steps: int) -> tuple[np.ndarray, ...]:
        """obs, action, reward, next_obs, terminated and truncated, each [steps, environments, ...].

        Where a reset takes a step of its own, the batch plays on until each environment has enough real ones.
        """
        if not self.started:
            self.start()
        rows, real, missing = [], [], steps
        while missing:
            for _ in range(missing):
                obs = self.obs
                action, for_batch = act(obs)
                real.append(~self.resetting)
                rows.append((obs, action, *self.step(for_batch)))
            missing = steps - np.sum(real, axis=0).min()
        kept = np.argsort(~np.array(real), axis=0, kind="stable")[:steps], np.arange(self.count)
        columns = tuple(np.array(column)[kept] for column in zip(*rows, strict=True))
        if not all(np.isfinite(column).all() for column in columns if column.dtype.kind == "f"):
            raise TrainingError("the environment's observation or reward is not finite; mend it.")
        return columns

    def pop_episodes(self) -> list[tuple[float, int]]:
        """The return and length of each episode that ended since the last call."""
        finished, self.finished = self.finished, []
        return finished

    def state_dict(self) -> dict[str, Any]:
        return {"starts": self.starts, "finished": list(self.finished)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        warn("a native batch cannot be replayed, so new episodes start: the run goes on, not bit for bit.")
        self.starts, self.started, self.finished = state["starts"] + 1, False, list(state["finished"])

    def close(self) -> None:
        self.batch.close()


def with_final_obs(members: Mapping[str, Any], info: Mapping[str, Any], ended: np.ndarray) -> dict[str, Any]:
    """A batch that resets in the same step shows the next episodes' first observations, and keeps the last aside."""
    require("final_obs" in info, "the environment resets in the same step, and must give info['final_obs'].")
    members = {key: np.array(member) for key, member in members.items()}
    for index in np.flatnonzero(ended):
        for key, member in leaves(info["final_obs"][index]).items():
            members[key][index] = member
    return members
