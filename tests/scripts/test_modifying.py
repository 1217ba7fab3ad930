"""The worked example of docs/modifying.md, applied as it is printed."""

import re

import numpy as np
import pytest
import torch

from tests.helpers.editing import crash, edited, run
from tests.helpers.support import ROOT, policy, same_weights


@pytest.fixture
def sac():
    blocks = re.findall(r"```diff\n(.*?)```", (ROOT / "docs" / "modifying.md").read_text(), re.DOTALL)
    hunks = [hunk.splitlines(keepends=True) for block in blocks for hunk in block.split("@@\n")]
    sides = [["".join(line[1:] for line in hunk if line[0] in kept) for kept in (" -", " +")] for hunk in hunks]
    return edited("td3", *sides, file="sac.py")


def test_the_log_probability_is_that_of_a_squashed_gaussian(sac):
    head = sac.BoxActions(sac.Args(), sac.Spaces([], [-1.0], [1.0]))
    action, log_prob = head.draw(torch.tensor([[0.3, -1.0]]).repeat(5, 1))
    normal = torch.distributions.Normal(0.3, np.exp(-1.0))
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob.float(), squashed.log_prob(action[:, 0]).float(), atol=1e-4, rtol=0)


def test_it_resumes_exactly_and_exports(sac, monkeypatch, real_export):
    run(sac, run_dir="whole", eval_freq=0)
    crash(sac, 30, monkeypatch, eval_freq=0)
    assert run(sac, resume=True, eval_freq=0)["alpha"] != pytest.approx(0.2)
    assert same_weights("run", "whole")
    obs = np.random.default_rng(0).normal(size=(5, 3))
    assert policy()(obs).shape == (5, 1) and (policy()(obs) == policy("whole")(obs)).all()


@pytest.mark.long
def test_it_solves_pendulum_with_the_default_flags(sac):
    summary = sac.train(sac.Args())
    assert summary["compiled"] and summary["eval_return"] > -200
