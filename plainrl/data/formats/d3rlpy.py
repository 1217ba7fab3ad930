"""d3rlpy 2.x's `ReplayBuffer.dump`: numbered arrays for each episode, without its final observation."""

from itertools import count, takewhile

from plainrl.data.archive import Archive, Arrays
from plainrl.data.formats.episodes import join_episodes, last_rows
from plainrl.data.options import Options

FLAGS = ()


def matches(archive: Archive) -> bool:
    return archive.holds("columns", "num_episodes")


def read(archive: Archive, options: Options) -> Arrays:
    episodes = [read_episode(archive, number) for number in range(int(archive.array("num_episodes")))]
    return join_episodes(archive, episodes)


def read_episode(archive: Archive, number: int) -> Arrays:
    name = f"observations_{number}"
    tuple_members = takewhile(lambda member: f"{name}_{member}" in archive, count())
    episode = {f"obs/{member}": archive.array(f"{name}_{member}") for member in tuple_members}
    episode = episode or {"obs": archive.array(name)}
    episode |= {key: archive.array(f"{key}_{number}") for key in ("actions", "rewards")}
    last = last_rows([archive.same_rows(episode, f"episode {number}")])
    terminated = bool(archive.array(f"terminated_{number}"))
    return episode | {"terminated": last & terminated, "truncated": last & (not terminated)}
