"""The commands behind the published scores."""

from __future__ import annotations

SEEDS = (1, 2, 3)
OTHER_SEEDS: dict[str, tuple[int, ...]] = {  # By task.
    "breakout-ppo": (4,),
    "football": (1, 2, 3, 4, 5),
    "halfcheetah-1m": (1,),
    "hopper-peer": (1, 2, 3, 4, 5),
    "pusht": (1,),
    "pusht-90": (1,),
    **dict.fromkeys(["halfcheetah-ppo", "hopper-ppo", "walker-ppo"], (1, 2, 3, 4, 5)),
}
# The commits whose scripts made a task's curves, where those are not today's. A long test shows that today's scripts
# make the same updates with the task's flags.
MEASURED_AT = {
    **dict.fromkeys(["halfcheetah", "halfcheetah-1m", "hopper", "pendulum", "cartpole", "football"], ("1edd826",)),
    **dict.fromkeys(["hopper-medium", "hopper-medium-replay", "cartpole-random"], ("1edd826",)),
    "hopper-peer": ("1edd826", "c12abd7"),
    "pen-expert": ("c12abd7",),
}

# The papers' own algorithms, without the departures that the scripts have by default.
UNSCALED = "--no-norm-obs --no-norm-reward"
PLAIN_BCQ = "--lr 3e-4 --reward-scale 1 --n-step 3 --no-anneal-lr --no-calibrate"

PPO_MUJOCO = (
    "--config configs/ppo_cleanrl_mujoco.toml --log-freq 50000 --eval-freq 50000 --eval-episodes 10 --save-freq 0"
)
TD3 = "td3 --config configs/td3_paper_2018.toml"
CHEETAH = "--env-id HalfCheetah-v5 --log-freq 10000 --eval-freq 10000 --eval-episodes 10"
HOPPER = "--env-id Hopper-v5 --steps 300000 --log-freq 5000"
HOPPER_IQL = (
    "--config configs/iql_paper_locomotion.toml --env-id Hopper-v5 --steps 200000 --log-freq 10000 --eval-freq 10000"
)
HOPPER_DQL = (
    "--config configs/dql_paper_locomotion.toml --env-id Hopper-v5 --steps 50000 --max-grad-norm 4 --eval-freq 10000"
)
MEDIUM, MEDIUM_REPLAY = "--dataset {out}/hopper-medium.npz", "--dataset {out}/hopper-medium-replay.npz"
PENDULUM = "--eval-freq 2500 --eval-episodes 100"
CARTPOLE = "--config configs/td3_ddpg_cartpole.toml"
FOOTBALL = "--config configs/td3_ddpg_football.toml"  # Needs the game: see docs/environments.md.
BREAKOUT = "--env-id plainrl.envs.minatar:Breakout-v0"
PUSHT = "dql --config configs/dql_pusht.toml --env-id benchmarks.scores.pusht:PushT-v0 --dataset {out}/pusht"
CLONING = "--eta 0 --candidates 1"
PEN = "--env-id benchmarks.scores.pen:Pen-v0 --dataset {out}/pen-expert.npz --eval-freq 0 --eval-episodes 300"
PEN_IQL = f"iql --config configs/iql_paper_adroit.toml --tau 0.8 --beta 3 {PEN} --log-freq 10000"
PEER = "benchmarks.scores.sb3_td3"  # A command that starts with this runs in Stable-Baselines3's environment.

COLLECTED = {  # For a task on collected data: the file, and the module that makes it.
    "hopper-medium": ("hopper-medium.npz", "benchmarks.scores.hopper_data"),
    "hopper-medium-replay": ("hopper-medium-replay.npz", "benchmarks.scores.hopper_data"),
}
FROM_PUBLIC = {  # The same, for data that is made from a file in the folder of public datasets.
    "pusht": ("pusht.npz", "benchmarks.scores.pusht_data"),
    "pusht-90": ("pusht-90.npz", "benchmarks.scores.pusht_data"),
    "pen-expert": ("pen-expert.npz", "benchmarks.scores.pen_data"),
}
ON_REQUEST = ("football",)  # It needs its game.

# By task, then by the label of a curve. {out} is the folder of the runs.
TASKS = {
    "pusht": {"DQL": f"{PUSHT}.npz"},
    "pusht-90": {"DQL": f"{PUSHT}-90.npz", "DQL cloning": f"{PUSHT}-90.npz {CLONING}"},
    "pen-expert": {
        "IQL": f"{PEN_IQL} --steps 300000",
        "IQL short": f"{PEN_IQL} --steps 100000",
        "IQL cloning": f"{PEN_IQL} --steps 100000 --beta 0",
    },
    "halfcheetah-ppo": {"PPO": f"ppo --env-id HalfCheetah-v5 {PPO_MUJOCO}"},
    "hopper-ppo": {"PPO": f"ppo --env-id Hopper-v5 {PPO_MUJOCO}"},
    "walker-ppo": {"PPO": f"ppo --env-id Walker2d-v5 {PPO_MUJOCO}"},
    "hopper": {"TD3": f"{TD3} {HOPPER} --save-freq 5000"},
    "hopper-peer": {
        "TD3": f"td3 --config configs/td3_paper.toml {HOPPER}",
        "SB3": f"{PEER} --config configs/td3_paper.toml --env-id Hopper-v5 --steps 300000",
    },
    "hopper-medium": {
        "IQL": f"iql {HOPPER_IQL} {MEDIUM}",
        "IQL cloning": f"iql {HOPPER_IQL} {MEDIUM} --beta 0",
    },
    "hopper-medium-replay": {
        "IQL": f"iql {HOPPER_IQL} {MEDIUM_REPLAY}",
        "IQL cloning": f"iql {HOPPER_IQL} {MEDIUM_REPLAY} --beta 0",
        "DQL": f"dql {HOPPER_DQL} {MEDIUM_REPLAY}",
    },
    "halfcheetah": {
        "TD3": f"{TD3} {CHEETAH} --learning-starts 10000 --steps 300000",
        "DDPG": f"ddpg --config configs/ddpg_paper.toml {CHEETAH} --steps 300000",
    },
    "halfcheetah-1m": {"TD3": f"{TD3} {CHEETAH} --learning-starts 10000"},
    "cartpole-random": {"BCQ": f"bcq_discrete {PLAIN_BCQ} --eval-freq 2000"},
    "pendulum": {"TD3": f"td3 {UNSCALED} {PENDULUM}", "DDPG": f"ddpg {UNSCALED} {PENDULUM}"},
    "cartpole": {"TD3": f"td3 {CARTPOLE}", "DDPG": f"ddpg {CARTPOLE}"},
    "football": {"TD3": f"td3 {FOOTBALL}", "DDPG": f"ddpg {FOOTBALL}"},
    "cartpole-ppo": {"PPO": "ppo --eval-freq 20000 --eval-episodes 100"},
    "taxi-ppo": {"PPO": "ppo --config configs/ppo_taxi.toml"},
    "breakout-ppo": {"PPO": f"ppo --config configs/ppo_minatar.toml {BREAKOUT}"},
}
