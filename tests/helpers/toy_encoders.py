"""Stand-ins for a pretrained image encoder, for --image-encoder toy_encoders:NAME."""

import torch
from torch import nn


class Colours(nn.Module):
    """Each channel's mean over the left and over the right half, from 0 to 255: a frame's features can be read."""

    frames = 0

    def forward(self, pictures):
        Colours.frames += len(pictures)
        return 255 * torch.cat([half.mean((2, 3)) for half in pictures.chunk(2, 3)], 1)


def tiny():
    """Like a timm model, with a dead feature and one that barely stirs."""
    net = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(2))
    net[0].bias.data[0] = -100
    net[1].weight.data[1] = 1e-5
    net.pretrained_cfg = {"input_size": (3, 12, 12), "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}
    return net


def retrained():
    net = tiny()
    net[0].weight.data[3, 0, 0, 0] += 1e-3
    return net


def rewired():
    net = tiny()
    net[2] = nn.Tanh()
    return net


def misfit():
    return nn.Linear(5, 5)
