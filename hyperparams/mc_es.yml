# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default: &default
  policy: TabularPolicy
  n_timesteps: 1000000
  n_envs: 16
  # Training episodes end on an env without a time limit too. Other envs keep their own.
  env_wrapper: sb3_ac_family.envs.ensure_time_limit

# With the default's larger steps, noise can still flip a close choice at the end.
FrozenLake-v1:
  <<: *default
  n_timesteps: 500000
  step_exponent: 0.7

# The best policy takes about 100 steps. Cutting returns at 60 gives more starts and less noise for the same budget.
FrozenLake8x8-v1:
  <<: *default
  n_timesteps: 4000000
  n_envs: 32
  gamma: 0.995
  max_episode_steps: 60
  step_exponent: 0.7

Blackjack-v1:
  <<: *default
  n_timesteps: 300000
  gamma: 1.0
  step_exponent: 1.0
