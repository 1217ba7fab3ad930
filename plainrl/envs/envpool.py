"""Only a plain gymnasium.make imports this. For plainrl.envs.envpool:CartPole-v1 it would go on to make its own."""

raise ImportError(
    "envpool's names are also Gymnasium's, so gymnasium.make cannot make them; "
    "start the script as `plainrl ppo ...`, or call plainrl.envs.making.make."
)
