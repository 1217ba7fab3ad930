"""Replays recordings of the reference implementations: the same weights, batches and draws must give the same results.

The recordings' README describes their keys, and the known differences that the replays allow for.
"""

import math

import pytest
import torch

import bcq_discrete
import ddpg
import dql
import iql
import ppo
import td3
from tests.helpers.support import box_spaces
from tests.helpers.traces import COLUMNS, Trace, agree

UPDATES = range(12)
PAPERS = {  # Each replay starts from the paper's config, so that must switch off every departure of the defaults.
    "iql": "iql_paper_locomotion",
    "dql": "dql_paper_locomotion",
    "bcq_discrete": "bcq_discrete_paper",
    "td3": "td3_paper",
    "ddpg": "ddpg_paper",
}


def twins(critics, targets):
    pairs = {"critic": critics, "target_critic": targets}
    return {f"{name}{number}": net for name, nets in pairs.items() for number, net in enumerate(nets, 1)}


def draws(monkeypatch, name, values):
    """Make a function of torch give the recorded draws."""
    left = iter(values)
    monkeypatch.setattr(torch, name, lambda *_, **__: next(left))


@pytest.mark.parametrize("name", ["iql", "iql_state_std"])
def test_iql(name):
    trace = Trace(name)
    agent = iql.Agent(args := trace.args(iql, PAPERS["iql"]), box_spaces(iql, 4, 3))
    std = {} if args.state_dependent_std else {"log_std": agent.policy.log_std}
    trace.load(actor=agent.policy.net, value=agent.value, **twins(agent.critics.nets, agent.target_critics.nets), **std)
    metrics = []
    for update in UPDATES:
        agent.policy_optimizer.lr.fill_(args.lr * (1 + math.cos(math.pi * update / args.steps)) / 2)
        metrics.append(agent.update(iql.Log(*trace.batch(update), episode=None)))
    trace.check(metrics)


@pytest.mark.parametrize("name", ["dql", "dql_max_q"])
def test_dql(name, monkeypatch):
    trace = Trace(name)
    agent = dql.Agent(args := trace.args(dql, PAPERS["dql"]), box_spaces(dql, 4, 2))
    actor, averaged = agent.policy.actor, agent.averaged_actor
    critics = twins(agent.critics.nets, agent.policy.target_critics.nets)
    trace.load(actor=actor.net, time=actor.time, averaged_actor=averaged.net, averaged_time=averaged.time, **critics)
    chains = [trace[f"draw/{kind}_action_noise"][update] for update in UPDATES for kind in ("next", "own")]
    draws(monkeypatch, "randn", [noise.flip(0).transpose(0, 1) for noise in chains])
    draws(monkeypatch, "randint", trace["draw/timestep"])
    draws(monkeypatch, "randn_like", trace["draw/denoising_noise"])
    draws(monkeypatch, "rand", trace["draw/critic"] - 1.0)
    metrics = []
    for update in UPDATES:
        obs, action, reward, next_obs, terminated = trace.batch(update)
        real, discount = torch.ones_like(action[:, None], dtype=torch.bool), args.gamma * (1 - terminated)
        batch = dql.Batch(obs[:, None], action[:, None], real, reward, next_obs[:, None], discount)
        metrics.append(agent.update(batch))
    trace.check(metrics)


@pytest.mark.parametrize("name", ["bcq_authors", "bcq_tianshou"])
def test_bcq(name):
    trace, script = Trace(name), bcq_discrete
    count = len(trace["init/q/2/bias"])
    spaces = script.Spaces(4, [0], [count - 1])
    agent = script.Agent(args := trace.args(script, PAPERS["bcq_discrete"]), spaces)
    trace.load(q=agent.policy.q, behavior=agent.policy.behavior, target_q=agent.target_q)
    obs, action, reward, next_obs, terminated = (trace[f"log/{column}"].float() for column in COLUMNS)
    ends = (trace["log/terminated"] + trace["log/truncated"] > 0).long()
    log = script.Log(obs, action[:, None], reward, next_obs, terminated, ends.cumsum(0) - ends)
    metrics, history = [], []
    for done, source in enumerate(trace["reference/target_source"]):
        history.append({key: value.clone() for key, value in agent.policy.q.state_dict().items()})
        if source > 0:
            agent.target_q.load_state_dict(history[source])
        if done in UPDATES:
            metrics.append(agent.update(script.batches(log, trace["draw/rows"][done], args, spaces)))
    trace.check(metrics)


def replayed(trace, update, agent):
    *columns, terminated = trace.batch(update)
    return td3.Batch(*columns, discount=agent.args.gamma * (1 - terminated))


def test_td3(monkeypatch):
    trace = Trace("td3")
    agent = td3.Agent(trace.args(td3, PAPERS["td3"]), box_spaces(td3, 4, 2))
    trace.load(actor=agent.policy.actor, target_actor=agent.target_actor, **twins(agent.critics, agent.target_critics))
    draws(monkeypatch, "randn_like", trace["draw/target_noise"])
    trace.check([agent.update(replayed(trace, update, agent), update % 2 == 1) for update in UPDATES])


def test_ddpg():
    trace = Trace("ddpg")
    agent = ddpg.Agent(trace.args(ddpg, PAPERS["ddpg"]), box_spaces(ddpg, 4, 2))
    critics = twins([agent.critic], [agent.target_critic])
    trace.load(actor=agent.policy.actor, target_actor=agent.target_actor, **critics)
    trace.check([agent.update(replayed(trace, update, agent)) for update in UPDATES])


@pytest.mark.parametrize("name", ["ppo_discrete", "ppo_continuous"])
def test_ppo(name):
    trace, spaces = Trace(name), box_spaces(ppo, 4, 2)
    if name == "ppo_discrete":
        spaces = ppo.Spaces(4, [0], [len(trace["init/actor/2/bias"]) - 1], discrete=True)
    agent = ppo.Agent(args := trace.args(ppo), spaces)
    std = {} if spaces.discrete else {"log_std": agent.policy.head.log_std}
    trace.load(actor=agent.policy.actor, value=agent.value, **std)
    samples = agent.assess(ppo.Rollout(**trace.under("rollout/")))
    for column in "log_prob", "value", "advantage":
        agree(getattr(samples, column), trace.arrays[f"gae/{column}"].ravel(), column)
    metrics = [agent.update(ppo.Samples(*(column[rows] for column in samples))) for rows in trace["draw/rows"]]
    trace.check(metrics, value_loss=2, policy_loss=math.sqrt(31 / 32) if args.norm_adv else 1)
