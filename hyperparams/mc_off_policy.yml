# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default: &default
  policy: TabularPolicy
  n_timesteps: 1000000
  n_envs: 16
  # Training episodes end on an env without a time limit too. Other envs keep their own.
  env_wrapper: sb3_ac_family.envs.ensure_time_limit

CliffWalking-v1:
  <<: *default
  n_timesteps: 300000
  gamma: 0.9
  exploration_final_eps: 0.2
  max_episode_steps: 10000

Taxi-v4:
  <<: *default
  gamma: 0.9
  exploration_fraction: 0.6
  step_exponent: 0.55

Blackjack-v1:
  <<: *default
  n_timesteps: 400000
  gamma: 1.0
  step_exponent: 1.0
  exploration_final_eps: 0.5
