"""--keep: only the successful episodes, or the best by return."""

import math
from contextlib import suppress

import numpy as np

from plainrl.data.columns import episodes
from plainrl.data.dataset import Dataset, drop_rows
from plainrl.errors import UsageError, require, say


def share_of(keep: str | float) -> float:
    with suppress(ValueError):
        if 0 < (share := float(str(keep).removesuffix("%")) / (100 if str(keep).endswith("%") else 1)) <= 1:
            return share
    raise UsageError(f"--keep is {keep}; give success, or a share above 0 and up to 1, such as 0.3.")


def keep_episodes(data: Dataset, keep: str | float) -> None:
    """They stay in their order. Among equal returns, the earlier episodes go first."""
    each = episodes(data)
    if each is None:
        raise UsageError("--keep needs whole episodes, and the rows are shuffled; save them in time order.")
    starts = each.starts
    returns = each.returns
    if keep == "success":
        chosen = np.ones(len(starts), bool) if data.success is None else data.success[starts]
        require(chosen.any(), "no episode is marked as a success; check --success, or leave out --keep.")
        say(f"Keeping the {chosen.sum():,} of {len(starts):,} episodes that succeeded.")
    else:
        count = max(1, math.floor(share_of(keep) * len(starts) + 0.5))
        problem = f"--keep {keep} ranks episodes by return, and all have {returns[0]:g}"
        require(np.ptp(returns) or count == len(starts), f"{problem}; give rewards, or use --keep success.")
        chosen = np.isin(np.arange(len(starts)), np.argsort(-returns, kind="stable")[:count])
        tied = (returns[~chosen] == (lowest := returns[chosen].min())).sum()
        ties = f" {tied:,} later ones with that return are left out." if tied else ""
        say(f"Keeping the best {count:,} of {len(starts):,} episodes, whose returns are {lowest:,.4g} or more.{ties}")
    drop_rows(data, np.repeat(~chosen, each.lengths))
    data.returns = returns[chosen]
