"""The edits that the docs show, each as (old, new) replacements above a script's divider."""

# In any script: the policy sees the two latest observations, in training and in evaluation.
WRAPPER = [
    (
        "    return env(**args.env_kwargs)\n",
        "    return gym.wrappers.FrameStackObservation(env(**args.env_kwargs), 2)\n",
    ),
]

# In ppo.py or td3.py: learn from the reward less a cost. The reported returns stay the environment's.
COST_FLAG = (
    "class Args:\n",
    'class Args:\n    cost_weight: float = 1.0  # What a unit of info["cost"] takes from the reward.\n',
)
PPO_COST = [
    COST_FLAG,
    (
        "                    rows.append(",
        '                    cost = np.array([info["cost"] for info in infos])\n'
        "                    reward = reward - args.cost_weight * cost\n"
        "                    rows.append(",
    ),
]
TD3_COST = [
    COST_FLAG,
    (
        "            buffer.add(",
        '            reward -= args.cost_weight * info["cost"]\n            buffer.add(',
    ),
]

# In td3.py: replay a row more often the larger its last TD error was. There are no importance weights.
TD3_PRIORITIES = [
    (
        "        self.reward_scale = nn.Buffer(torch.tensor(1.0))\n",
        "        self.reward_scale = nn.Buffer(torch.tensor(1.0))\n"
        "        self.priority = nn.Buffer(torch.ones(args.buffer_size))  # One for each row.\n",
    ),
    (
        "            return dict(q_loss=q_loss, q_mean=q[0])\n",
        "            return dict(q_loss=q_loss, q_mean=q[0], td_error=q[0] - target)\n",
    ),
    (
        "actor_loss=actor_loss)\n",
        "actor_loss=actor_loss, td_error=q[0] - target)\n",
    ),
    (
        "                rows = buffer.draw(args.batch_size)  # Outside the graph, since their range grows.\n"
        "                metrics = update(rows, step % args.policy_frequency == 0)\n",
        "                priority = agent.priority[: len(buffer)]\n"
        "                priority[(buffer.added - 1) % len(buffer)] = priority.max()  # The new row.\n"
        "                rows = torch.multinomial(priority, args.batch_size, replacement=True)\n"
        "                metrics = update(rows, step % args.policy_frequency == 0)\n"
        '                priority[rows] = (metrics["td_error"].abs() + 1e-3) ** 0.6\n',
    ),
]
