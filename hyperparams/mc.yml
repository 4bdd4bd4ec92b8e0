# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default: &default
  policy: TabularPolicy
  n_timesteps: 1000000
  n_envs: 16
  # Training episodes end on an env without a time limit too. Other envs keep their own.
  env_wrapper: sb3_ac_family.envs.ensure_time_limit

# The best policy takes about 100 steps. Returns that are cut at 60, and completed from the table, have less noise.
FrozenLake8x8-v1:
  <<: *default
  n_timesteps: 3000000
  n_envs: 32
  gamma: 0.995
  max_episode_steps: 60
  step_exponent: 0.7
  exploration_final_eps: 0.1

# With whole returns, the greedy policy often never reaches the goal.
CliffWalking-v1:
  <<: *default
  n_timesteps: 500000
  max_episode_steps: 30
  exploration_final_eps: 0.02
  exploration_fraction: 0.5

Taxi-v4:
  <<: *default
  n_timesteps: 700000
  gamma: 0.9
  exploration_final_eps: 0.1
  exploration_fraction: 0.5
  step_exponent: 0.7

# With a small epsilon from the start, the averages are not weighed down by returns of random play.
Blackjack-v1:
  <<: *default
  n_timesteps: 600000
  gamma: 1.0
  step_exponent: 0.9
  exploration_initial_eps: 0.15
  exploration_fraction: 1.0
