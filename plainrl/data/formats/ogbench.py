"""OGBench's NPZ: no rewards, and `terminals` on each trajectory's last row, which is a cut and never a terminal."""

import numpy as np

from plainrl.data.archive import Archive, Arrays
from plainrl.data.dataset import KEYS
from plainrl.data.formats.array_roles import NAMES
from plainrl.data.formats.episodes import read_rewards
from plainrl.data.names import bare_name
from plainrl.data.options import Options
from plainrl.errors import require, say

FLAGS = ("rewards_file",)


def matches(archive: Archive) -> bool:
    names = {bare_name(name) for name in archive.members()}
    other_ends = [name for role in ("terminated", "truncated", "end", "start") for name in KEYS[role]]
    usual = archive.holds("observations", "actions", "terminals") and not names & {*other_ends}
    usual = usual and archive.header("terminals")[0][1:] in ((), (1,))
    return usual and (not names & {*NAMES["reward"]} or "valids" in archive)


def read(archive: Archive, options: Options) -> Arrays:
    names = ["observations", "actions"] + ["next_observations"] * ("next_observations" in archive)
    arrays = {name: archive.array(name) for name in names}
    # The compact form sets `terminals` on the last two rows, and clears `valids` on the last.
    last = arrays["truncated"] = (
        archive.array("valids") == 0 if "valids" in archive else archive.array("terminals") != 0
    )
    rows = archive.same_rows(arrays)
    say("This is OGBench's layout: taking terminals as cut-offs (--episode-ends overrules this).")
    arrays["masks"] = np.ones(rows)
    for name, given in read_rewards(archive, "rewards", options, "OGBench").items():
        if given.size == rows:
            arrays[name] = given
            continue
        counts = f"{name} has {given.size:,} values for {rows:,} rows and {np.sum(~last):,} transitions"
        require(given.size == np.sum(~last), f"{counts}; give --rewards-file one for each of either.")
        arrays.setdefault(name, np.zeros(rows))[~last] = given.ravel()  # OGBench's own loader drops the last rows.
    if "next_observations" not in arrays:  # A last row is only a final observation, even at the goal.
        arrays["masks"] = np.where(last, 1, arrays["masks"].reshape(rows))
    return arrays
