import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers.converting import plainrl
from tests.helpers.editing import run, written
from tests.helpers.support import ROOT, TINY, bandit, box_spaces, checkpoint, policy, random_arrays, set_output


@pytest.fixture
def rebrac():
    return written("rebrac")


def by_hand(rebrac, args):
    """Both actors give (0.5, 0.5). The log has (0, 0), then (0, -0.5), and its rows go on, are cut off, and end."""
    agent = rebrac.Agent(
        replace(args, hidden_sizes=(), lr=1e-12, gamma=0.9, policy_noise=0.0), box_spaces(rebrac, 1, 2)
    )
    for actor in agent.policy.actor, agent.target_actor:
        set_output(actor[0], math.atanh(0.5), math.atanh(0.5))
    for net, q in zip([*agent.target_critics.nets, *agent.critics.nets], [20.0, 10.0, 4.0, -2.0], strict=True):
        set_output(net[-1], q)
    obs, ends, has_next = torch.zeros(3, 1), torch.tensor([0.0, 0, 1]), torch.tensor([True, False, False])
    next_action = torch.tensor([[0, -0.5]] * 3)
    return agent, rebrac.Batch(obs, torch.zeros(3, 2), torch.ones(3), obs, ends, next_action, has_next)


def test_one_update_by_hand(rebrac):
    agent, batch = by_hand(rebrac, rebrac.Args(actor_bc=3.0, critic_bc=2.0, target_update_rate=0.1))
    assert agent.target(batch).tolist() == pytest.approx([1 + 0.9 * (10 - 2 * 1.25), 10, 1])
    assert set(agent.update(batch, update_actor=False)) == {"q_loss", "q_mean"}
    assert agent.target_critics.nets[0][-1].bias == 20
    q_loss = (3.75**2 + 6**2 + 3**2 + 9.75**2 + 12**2 + 3**2) / 3
    assert {name: value.mean().item() for name, value in agent.update(batch).items()} == pytest.approx(
        {"q_loss": q_loss, "q_mean": 4, "bc_loss": 0.5, "actor_loss": 3 * 0.5 + 2 / 2}
    )
    assert agent.target_critics.nets[0][-1].bias.item() == pytest.approx(18.4)


def test_the_config_gives_plain_td3_bc(rebrac):
    args = rebrac.parse_args(["--config", str(ROOT / "configs" / "rebrac_td3bc.toml")])
    agent, batch = by_hand(rebrac, args)
    assert agent.target(batch).tolist() == pytest.approx([10, 10, 1])
    assert agent.update(batch)["actor_loss"].item() == pytest.approx(0.25 - 2.5 * 4 / 4)
    for settings, count in (args, 0), (rebrac.Args(), 6):
        layers = rebrac.Agent(settings, box_spaces(rebrac)).critics.modules()
        assert sum(isinstance(layer, torch.nn.LayerNorm) for layer in layers) == count


def test_the_next_action_never_comes_from_another_episode(rebrac):
    column = torch.arange(5.0)[:, None]
    log = rebrac.Log(column, column, column[:, 0], column, torch.zeros(5), torch.tensor([0, 0, 1, 1, 1]))
    batch = rebrac.batches(log, torch.arange(5), rebrac.Args())
    assert batch.has_next.tolist() == [True, False, True, True, False]
    assert batch.next_action[batch.has_next, 0].tolist() == [1, 3, 4]


def test_shuffled_rows_need_the_second_penalty_off(rebrac):
    order = np.random.default_rng(0).permutation(120)
    np.savez("data.npz", **{name: column[order] for name, column in random_arrays().items()})
    with pytest.raises(rebrac.UsageError, match="--critic-bc 0"):
        run(rebrac)
    assert run(rebrac, critic_bc=0.0, steps=2)["steps"] == 2


def test_the_actor_climbs_q_as_far_as_the_penalty_lets_it(rebrac):
    """Q is 2 + a, so the loss is a^2 - (2 + a) / |2 + a|, whose pull and penalty balance at a = 0.225."""
    actions = np.random.default_rng(0).permutation(np.linspace(-1, 1, 400))
    settings = TINY | {"actor_bc": 1.0, "lr": 3e-3, "batch_size": 256, "steps": 400, "reward_scale": 1.0}
    rebrac.train(rebrac.Args(**settings, run_dir="run"), data=bandit(actions, 2 + actions))
    assert policy()([[0]]).item() == pytest.approx(0.225, abs=0.06)


def test_fine_tuning_keeps_the_actors_delay(rebrac):
    run(rebrac, steps=10)
    few = "--steps 20 --critic-warmup 0 --no-compile --threads 1 --eval-episodes 1 --run-dir tuned"
    assert not plainrl("finetune", "run", *few.split())
    assert [checkpoint("tuned")["agent"][f"{name}_optimizer.count"] for name in ("policy", "critic")] == [15, 30]
