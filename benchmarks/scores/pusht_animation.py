"""Redraw the README's animation: a Push-T policy's first evaluation episodes, side by side."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from PIL import Image

from plainrl.errors import exit_codes, require, say
from plainrl.flags import parse_args


@dataclass
class Args:
    policy: Path = Path("runs/results/pusht-90/dql/dql_seed=1/policy.pt2")  # Trained with configs/dql_pusht.toml.
    out: Path = Path("docs/plots/pusht.gif")  # The file to write.
    episodes: int = 4  # How many to show.


def film(policy: torch.nn.Module, seed: int) -> list[np.ndarray]:
    env = gym.make("benchmarks.scores.pusht:PushT-v0", visualization_width=200, visualization_height=200)
    (obs, _), score, ended = env.reset(seed=seed), 0.0, False
    history, chunk, frames = [obs, obs], list[np.ndarray](), [np.asarray(env.render())]
    while not ended:
        chunk = chunk or list(policy(torch.tensor(np.array([history]), dtype=torch.float32))[0].numpy())
        obs, gain, terminated, truncated, _ = env.step(chunk.pop(0))
        history, score, ended = [history[1], obs], score + float(gain), terminated or truncated
        frames.append(np.asarray(env.render()))
    say(f"The episode of seed {seed} scores {score:.2f}.")
    return frames


def main() -> None:
    with exit_codes(), torch.no_grad():
        args = parse_args(Args, __doc__)
        require(args.policy.is_file(), f"there is no {args.policy}; run the task pusht-90 first, or give --policy.")
        policy = torch.export.load(args.policy).module()
        torch.manual_seed(0)
        films = [film(policy, 1_000_000 + episode) for episode in range(args.episodes)]
        steps = range(0, max(map(len, films)) + 20, 2)  # Each episode rests on its last frame.
        pictures = [Image.fromarray(np.hstack([each[min(step, len(each) - 1)] for each in films])) for step in steps]
        palette = pictures[0].quantize(32, Image.Quantize.MAXCOVERAGE)
        first, *rest = (picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures)
        first.save(args.out, save_all=True, append_images=rest, duration=70, loop=0)


if __name__ == "__main__":
    main()
