"""The --threads of the tools that run a policy."""

import os
from typing import Any

import torch

from plainrl.errors import check_memory, check_range


def use_threads(args: Any) -> None:
    """Within limits: torch dies, with no message, of more threads than the system will start."""
    check_range(args, f"[1, {max(256, os.cpu_count() or 1)}]", "threads")
    check_memory(2e7 * args.threads, "cpu", "that number of threads", "lower --threads")
    torch.set_num_threads(args.threads)
