"""Random numbers that repeat, and that leave the caller's alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the generators that code draws from without naming one, and put them back afterwards."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        for start in torch.default_generator.manual_seed, random.seed, np.random.seed:
            start(int(seed) % 2**32)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
