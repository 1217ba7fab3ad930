"""The commands behind the published scores."""

from __future__ import annotations

SEEDS = (1, 2, 3)
OTHER_SEEDS: dict[str, tuple[int, ...]] = {  # By task.
    "football": (1, 2, 3, 4, 5),
    "halfcheetah-1m": (1,),
    "hopper-peer": (1, 2, 3, 4, 5),
    "pen-expert-rebrac": (1,),
}

# The papers' own algorithms, without the departures that the scripts have by default.
UNSCALED = "--no-norm-obs --no-norm-reward"
PLAIN_BCQ = "--lr 3e-4 --reward-scale 1 --n-step 3 --no-anneal-lr --no-calibrate"

PPO_MUJOCO = (
    "--config configs/ppo_cleanrl_mujoco.toml --log-freq 50000 --eval-freq 50000 --eval-episodes 10 --save-freq 0"
)
TD3 = "td3.py --config configs/td3_paper_2018.toml"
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
PUSHT = "dql.py --config configs/dql_pusht.toml --env-id benchmarks.scores.pusht:PushT-v0 --dataset {out}/pusht"
CLONING = "--eta 0 --candidates 1"
PEN = "--env-id benchmarks.scores.pen:Pen-v0 --dataset {out}/pen-expert.npz --eval-freq 0 --eval-episodes 300"
PEN_IQL = f"iql.py --config configs/iql_paper_adroit.toml --tau 0.8 --beta 3 {PEN} --log-freq 10000"
PEN_REBRAC = f"{{out}}/rebrac.py {PEN} --log-freq 10000 --steps 50000"
LOOSE_REBRAC = "--actor-bc 0.01 --critic-bc 0.01 --lr 3e-4 --no-anneal-lr --reward-scale 1 --relative-to none"
PEER = "benchmarks.scores.sb3_td3"  # A command that starts with this runs in Stable-Baselines3's environment.

COLLECTED = {  # For a task on collected data: the file, and the module that makes it.
    "hopper-medium": ("hopper-medium.npz", "benchmarks.scores.hopper_data"),
    "hopper-medium-replay": ("hopper-medium-replay.npz", "benchmarks.scores.hopper_data"),
    "breakout-noisy": ("breakout.npz", "benchmarks.scores.breakout_data"),
}
FROM_PUBLIC = {  # The same, for data that is made from a file in the folder of public datasets.
    "pusht": ("pusht.npz", "benchmarks.scores.pusht_data"),
    "pusht-90": ("pusht-90.npz", "benchmarks.scores.pusht_data"),
    "pen-expert": ("pen-expert.npz", "benchmarks.scores.pen_data"),
    "pen-expert-rebrac": ("pen-expert.npz", "benchmarks.scores.pen_data"),
}
ON_REQUEST = ("football",)  # It needs its game.

# By task, then by the label of a curve. {data} is the folder of real datasets, and {out} that of the runs,
# where a recipe is written out.
TASKS = {
    "pusht": {"DQL": f"{PUSHT}.npz", "DQL cloning": f"{PUSHT}.npz {CLONING}"},
    "pusht-90": {"DQL": f"{PUSHT}-90.npz"},
    "pen-expert": {
        "IQL": f"{PEN_IQL} --steps 300000",
        "IQL short": f"{PEN_IQL} --steps 100000",
        "IQL cloning": f"{PEN_IQL} --steps 100000 --beta 0",
    },
    "pen-expert-rebrac": {"ReBRAC": f"{PEN_REBRAC} {LOOSE_REBRAC}", "ReBRAC defaults": PEN_REBRAC},
    "halfcheetah-ppo": {"PPO": f"ppo.py --env-id HalfCheetah-v5 {PPO_MUJOCO}"},
    "hopper-ppo": {"PPO": f"ppo.py --env-id Hopper-v5 {PPO_MUJOCO}"},
    "walker-ppo": {"PPO": f"ppo.py --env-id Walker2d-v5 {PPO_MUJOCO}"},
    "hopper": {"TD3": f"{TD3} {HOPPER} --save-freq 5000"},
    "hopper-peer": {
        "TD3": f"td3.py --config configs/td3_paper.toml {HOPPER}",
        "SB3": f"{PEER} --config configs/td3_paper.toml --env-id Hopper-v5 --steps 300000",
    },
    "hopper-medium": {
        "IQL": f"iql.py {HOPPER_IQL} {MEDIUM}",
        "IQL cloning": f"iql.py {HOPPER_IQL} {MEDIUM} --beta 0",
    },
    "hopper-medium-replay": {
        "IQL": f"iql.py {HOPPER_IQL} {MEDIUM_REPLAY}",
        "IQL cloning": f"iql.py {HOPPER_IQL} {MEDIUM_REPLAY} --beta 0",
        "DQL": f"dql.py {HOPPER_DQL} {MEDIUM_REPLAY}",
        "DQL cloning": f"dql.py {HOPPER_DQL} {MEDIUM_REPLAY} {CLONING}",
    },
    "halfcheetah": {
        "TD3": f"{TD3} {CHEETAH} --learning-starts 10000 --steps 300000",
        "DDPG": f"ddpg.py --config configs/ddpg_paper.toml {CHEETAH} --steps 300000",
    },
    "halfcheetah-1m": {"TD3": f"{TD3} {CHEETAH} --learning-starts 10000"},
    "door-human": {
        "IQL": "iql.py --config configs/iql_paper_adroit.toml --dataset {data}/minari-door-human/D4RL/door/human-v2"
        " --steps 10000 --eval-freq 2500 --eval-episodes 20"
    },
    "cartpole-random": {"BCQ": f"bcq_discrete.py {PLAIN_BCQ} --eval-freq 2000"},
    "pendulum": {"TD3": f"td3.py {UNSCALED} {PENDULUM}", "DDPG": f"ddpg.py {UNSCALED} {PENDULUM}"},
    "cartpole": {"TD3": f"td3.py {CARTPOLE}", "DDPG": f"ddpg.py {CARTPOLE}"},
    "football": {"TD3": f"td3.py {FOOTBALL}", "DDPG": f"ddpg.py {FOOTBALL}"},
    "cartpole-ppo": {"PPO": "ppo.py --eval-freq 20000 --eval-episodes 100"},
    "pendulum-ppo": {"PPO": "ppo.py --env-id Pendulum-v1 --steps 200000 --eval-episodes 100"},
    "acrobot-ppo": {"PPO": "ppo.py --env-id Acrobot-v1 --steps 300000 --eval-freq 50000 --eval-episodes 100"},
    "cartpole-native": {
        "Gymnasium": "ppo.py --vector native --eval-episodes 100",
        "envpool": "ppo.py --vector native --env-id plainrl.envs.envpool:CartPole-v1 --eval-episodes 100",
    },
    "taxi-ppo": {"PPO": "ppo.py --config configs/ppo_taxi.toml"},
    "breakout-ppo": {"PPO": f"ppo.py --config configs/ppo_minatar.toml {BREAKOUT}"},
    "breakout-noisy": {
        "BCQ": f"bcq_discrete.py --config configs/bcq_discrete_minatar.toml --dataset {{out}}/breakout.npz {BREAKOUT}"
    },
}
