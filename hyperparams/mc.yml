# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default: &default
  policy: TabularPolicy
  n_timesteps: 1000000
  n_envs: 16
  # Training episodes end on an env without a time limit too. Other envs keep their own.
  env_wrapper: sb3_ac_family.envs.ensure_time_limit

FrozenLake-v1:
  <<: *default
  n_timesteps: 1500000
  step_exponent: 0.7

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
