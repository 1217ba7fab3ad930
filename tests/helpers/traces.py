"""Recordings of the reference implementations. Their README describes the keys."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.support import ROOT

COLUMNS = "obs", "action", "reward", "next_obs", "terminated"


class Trace:
    def __init__(self, name):
        if not (folder := os.environ.get("PLAINRL_TEST_TRACES")):
            pytest.skip("PLAINRL_TEST_TRACES does not name a folder of reference traces")
        self.arrays = dict(np.load(Path(folder, f"{name}.npz"), allow_pickle=False))

    def __getitem__(self, key):
        return torch.from_numpy(self.arrays[key])

    def under(self, prefix):
        return {key.removeprefix(prefix): value for key, value in self.arrays.items() if key.startswith(prefix)}

    def args(self, script, config=None):
        """The recorded settings, over those of a file in configs/."""
        hyper = {name: value.tolist() for name, value in self.under("hyper/").items()}
        if "cosine_schedule" in hyper:
            hyper["schedule"] = "cosine" if hyper.pop("cosine_schedule") else "vp"
        args = script.parse_args(["--config", str(ROOT / "configs" / f"{config}.toml")] if config else [])
        return replace(args, **hyper, device="cpu")

    def batch(self, update):
        return [self[f"batch/{name}"][update].float() for name in COLUMNS]

    def load(self, **nets):
        self.weights = {"log_std": nets.pop("log_std")} if "log_std" in nets else {}
        for name, net in nets.items():
            for depth, layer in enumerate(layer for layer in net.modules() if isinstance(layer, nn.Linear)):
                self.weights |= {f"{name}/{depth}/{kind}": value for kind, value in layer.named_parameters()}
        assert self.weights.keys() == self.under("init/").keys()
        for name, weight in self.weights.items():
            weight.data.copy_(self[f"init/{name}"])

    def check(self, metrics, **factors):
        for name, expected in self.under("loss/").items():
            agree(
                [row[name].float().mean().item() * factors.get(name, 1) for row in metrics if name in row],
                expected,
                name,
            )
        for name, weight in self.weights.items():
            agree(weight.detach(), self.arrays[f"final/{name}"], name)


def agree(ours, reference, name):
    assert np.shape(ours) == reference.shape, name
    assert (np.abs(np.asarray(ours) - reference) / np.maximum(1, np.abs(reference))).max() < 1e-4, name
