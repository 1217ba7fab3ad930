"""Load a trained agent of any script, and ask it for actions and values in your own units.

agent = plainrl.load("runs/robot")
agent.act(obs), agent.sample(obs), agent.q_value(obs, action), agent.state_value(obs)
action, state = agent.act(obs, state)  # For a policy with memory.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainrl.envs.spaces import flatten_obs, leaves
from plainrl.errors import UsageError, require
from plainrl.randomness import own_randomness
from plainrl.runs.memory import check_contract, state_size, step
from plainrl.runs.policies import ABOUT, action_table, snapshot, spaces_of
from plainrl.runs.rebuild import open_agent
from plainrl.runs.stored import Saved


def load(run: str | Path, script: str | Path | None = None) -> "TrainedAgent":
    """The agent in a checkpoint, or in a run folder's newest. `script` is the file of the edited copy that made it."""
    opened = open_agent(run, script)
    check_contract(policy := snapshot(opened.agent.policy), spaces_of(opened.checkpoint).obs_dim, run)
    kind = AgentWithMemory if state_size(policy) else TrainedAgent
    return kind(opened.script, opened.agent, opened.checkpoint)


class TrainedAgent:
    """Takes raw observations and actions, one or a batch, as arrays, tensors or lists. Gives NumPy arrays."""

    def __init__(self, script: ModuleType, agent: Any, checkpoint: Saved) -> None:
        self.module = agent.eval().requires_grad_(False)  # The script's own Agent, on the CPU.
        self.args, self.step = agent.args, checkpoint["step"]
        notes = checkpoint["notes"]
        self.about = {key: notes[key] for key in (*ABOUT, "no_rewards") if key in notes}  # From the dataset.
        self.spaces = spaces_of(checkpoint)
        self.obs_shape: tuple[int, ...] = getattr(agent.policy, "obs_shape", (self.spaces.obs_dim,))
        self.script, self.table = script, action_table(self.about)
        self.scale = notes.get("reward_multiplier", 1.0)
        self.cloned = only_cloned(checkpoint)
        self.state_size = state_size(agent.policy)
        with own_randomness(0):
            action, _ = step(agent.policy, torch.zeros(1, *self.obs_shape), torch.zeros(1, self.state_size))
        self.action_shape = tuple((action if self.table is None else self.table[action]).shape[1:])

    def act(self, obs: Any, seed: int | None = None) -> np.ndarray:
        """The action of the deployed policy. Only DQL's and FQL's are random."""
        return self.chosen(self.module.policy, obs, seed)

    def sample(self, obs: Any, seed: int | None = None) -> np.ndarray:
        """A random action, drawn as the script draws them when it explores."""
        require(hasattr(self.module, "sample"), "this Agent has no sample(obs); add one, or use act.")
        draw = self.module.sample
        if not self.spaces.discrete:
            return self.chosen(draw, obs, seed)
        # Row by row, since an epsilon-greedy choice tosses one coin in each call.
        return self.chosen(lambda rows: torch.cat([draw(row) for row in rows.split(1)]), obs, seed)

    def q_value(self, obs: Any, action: Any, steps_left: Any = None) -> np.ndarray:
        """The discounted sum of raw rewards after this action. One observation may go with a batch of actions."""
        require(hasattr(self.module, "q_value"), f"a run of {self.script.ALGORITHM} has no Q; ask for state_value.")
        rows, one_obs = self.rows_of(obs)
        actions, one_action = batch_of(action, self.action_shape, "action", self.about.get("action_names"))
        fits = one_obs or one_action or len(rows) == len(actions)
        require(fits, f"there are {len(rows)} observations and {len(actions)} actions; give as many of each, or one.")
        count = len(actions) if one_obs else len(rows)
        rows, actions = (each.expand(count, *each.shape[1:]).contiguous() for each in (rows, self.own_actions(actions)))
        return self.raw_values(self.module.q_value(rows, actions), one_obs and one_action, steps_left)

    def state_value(self, obs: Any, steps_left: Any = None) -> np.ndarray:
        """The same for an observation: the agent's V, or if it learns none, Q at the policy's action."""
        rows, single = self.rows_of(obs)
        if hasattr(self.module, "state_value"):
            return self.raw_values(self.module.state_value(rows), single, steps_left)
        require(hasattr(self.module, "q_value"), "this Agent has no state_value(obs) or q_value(obs, action); add one.")
        with own_randomness(0):
            return self.raw_values(self.module.q_value(rows, self.module.policy(rows)), single, steps_left)

    def rows_of(self, obs: Any) -> tuple[Tensor, bool]:
        parts = self.spaces.obs_parts
        if any("shape" in part for part in parts):
            return pictured_rows(obs, parts)
        if isinstance(obs, Mapping):
            problem = "the run did not record the members of its observation"
            require(parts[0]["key"] != "obs", f"{problem}; give gymnasium.spaces.flatten(space, obs).")
        is_id = len(parts) == 1 and parts[0]["one_hot_start"] is not None and np.ndim(obs) == 0
        if isinstance(obs, Mapping) or is_id:
            obs = flatten_obs(leaves(obs), parts, 1)[0]  # One observation, as the environment gives it.
        return batch_of(obs, self.obs_shape, "observation", self.about.get("obs_names"))

    def chosen(self, choose: Callable[[Tensor], Tensor], obs: Any, seed: int | None) -> np.ndarray:
        rows, single = self.rows_of(obs)
        with torch.no_grad(), nullcontext() if seed is None else own_randomness(seed):
            actions = choose(rows) if self.table is None else self.table[choose(rows)]
        return actions.numpy()[0] if single else actions.numpy()

    def own_actions(self, actions: Tensor) -> Tensor:
        """Actions as the Agent takes them: ids as integers, and the columns of a joined id as that id."""
        spaces = self.spaces
        if self.table is not None:
            matches = (actions[:, None] == self.table).all(-1)
            require(matches.any(1).all(), "the data never had that action; give a row of about['action_table'].")
            return matches.int().argmax(1)
        if not spaces.discrete:
            return actions
        valid = (actions % 1 == 0) & (actions >= torch.tensor(spaces.low)) & (actions <= torch.tensor(spaces.high))
        require(valid.all(), f"an action is no id from {spaces.low} to {spaces.high}; give whole numbers there.")
        return actions.long()

    def raw_values(self, values: Tensor, single: bool, steps_left: Any) -> np.ndarray:
        """Training saw reward * scale + shift, so a value holds the shift once for each step that is left."""
        require(not self.about.get("no_rewards"), "the run's data had no rewards, so it has no values; use act.")
        require(not self.cloned, "the run only cloned its data and trained no critic, so it has no values; use act.")
        result, shift = values.double().numpy(), getattr(self.args, "reward_shift", 0.0)
        if shift:
            problem = f"the run added --reward-shift {shift:g} to every step, so the raw value depends on their number"
            remedy = "give steps_left=, the steps until a terminal, or math.inf where only time limits end episodes"
            require(steps_left is not None, f"{problem}; {remedy}.")
            steps, gamma = np.asarray(steps_left, dtype=float), self.args.gamma
            valid = steps.shape in ((), result.shape) and (steps >= 1).all() and (gamma < 1 or steps.max() < math.inf)
            require(valid, "steps_left must be 1 or more, and finite at --gamma 1; give one, or one for each row.")
            result = result - shift * (steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma))
        return (result[0] if single else result) / self.scale


class AgentWithMemory(TrainedAgent):
    """Each observation comes with the state that the step before gave. At an episode's start that is zeros, or None."""

    def act(self, obs: Any, state: Any = None, seed: int | None = None) -> Any:  # type: ignore[override]
        """The action, and the next state."""
        return self.stepped(self.module.policy, obs, state, seed)

    def sample(self, obs: Any, state: Any = None, seed: int | None = None) -> Any:  # type: ignore[override]
        """A random action, and the next state."""
        require(hasattr(self.module, "sample"), "this Agent has no sample(obs, state); add one, or use act.")
        return self.stepped(self.module.sample, obs, state, seed)

    def state_value(self, obs: Any, state: Any = None, steps_left: Any = None) -> np.ndarray:  # type: ignore[override]
        require(hasattr(self.module, "state_value"), "this Agent has no state_value(obs, state); add one.")
        require(state is not None, "a value depends on the memory; give the state too, zeros at an episode's start.")
        rows, single = self.rows_of(obs)
        return self.raw_values(self.module.state_value(rows, self.states_of(state, len(rows))), single, steps_left)

    def states_of(self, state: Any, count: int) -> Tensor:
        if state is None:
            return torch.zeros(count, self.state_size)
        states, _ = batch_of(state, (self.state_size,), "state", None)
        require(len(states) == count, f"there are {count} observations and {len(states)} states; give as many of each.")
        return states

    def stepped(self, choose: Callable, obs: Any, state: Any, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
        rows, single = self.rows_of(obs)
        with torch.no_grad(), nullcontext() if seed is None else own_randomness(seed):
            actions, states = choose(rows, self.states_of(state, len(rows)))
        actions = actions if self.table is None else self.table[actions]
        return (actions.numpy()[0], states.numpy()[0]) if single else (actions.numpy(), states.numpy())


def only_cloned(checkpoint: Mapping[str, Any]) -> bool:
    """At these settings the scripts train no critic. Those of formats 1 and 2 did, as their logs show."""
    cloning = [{"beta": 0}, {"eta": 0, "candidates": 1}, {"unlikely_action_threshold": 1}]
    has_critic = "q_loss" in checkpoint["log"]
    return not has_critic and any(settings.items() <= checkpoint["settings"].items() for settings in cloning)


def pictured_rows(obs: Any, parts: list[dict[str, Any]]) -> tuple[Tensor, bool]:
    """As policy.pt2 takes them: a picture, or a dict of members. Flat rows will also do."""
    names = [part["key"].removeprefix("obs/") for part in parts]
    size = sum(part["size"] for part in parts)
    if not isinstance(obs, Mapping) and size in np.shape(obs)[-1:] and np.ndim(obs) <= 2:
        return batch_of(obs, (size,), "observation", None)
    given = {key[1:]: value for key, value in leaves(obs, "").items()} if isinstance(obs, Mapping) else {names[0]: obs}
    require(given.keys() >= set(names), f"the observation must be a dict of {', '.join(names)}; give all of those.")
    found = [batch_of(given[n], tuple(p.get("shape", [p["size"]])), n, None) for n, p in zip(names, parts, strict=True)]
    require(
        len({len(rows) for rows, _ in found}) == 1, "the members have unequal numbers of rows; give as many of each."
    )
    return torch.cat([rows.flatten(1) for rows, _ in found], dim=1), found[0][1]


def batch_of(given: Any, shape: tuple[int, ...], what: str, names: Any) -> tuple[Tensor, bool]:
    """Float32 rows of this shape, and whether one was given alone."""
    try:
        array = np.array(given.detach().cpu().numpy() if isinstance(given, Tensor) else given, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the {what} is no array of numbers ({error}); give one of shape {shape}.") from error
    single = array.shape == shape or (array.shape, shape) == ((), (1,))
    columns = f" ({', '.join(names)})" if names else ""
    problem = f"the {what} has shape {array.shape}; give one of shape {shape}{columns}, or a batch of those"
    require(single or (array.shape[1:] == shape and len(array)), f"{problem}.")
    require(np.isfinite(array).all(), f"the {what} is NaN or infinite; fix it.")
    return torch.from_numpy(array).reshape(-1, *shape), single
