# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default: &default
  policy: MlpPolicy
  n_timesteps: 1000000
  n_envs: 4

# The same, with the budget that each needs.
CartPole-v1: &short
  <<: *default
  n_timesteps: 100000

Acrobot-v1: *short

Pendulum-v1: *short

# Few random episodes reach the flag, so an update needs many of them.
MountainCar-v0:
  <<: *default
  n_timesteps: 200000
  n_envs: 16
  n_steps: 256
  gae_lambda: 0.98

# Only noise that keeps its direction for a while finds the flag.
MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 100000
  use_sde: true
  sde_sample_freq: 16
  policy_kwargs: {log_std_init: -1}

LunarLander-v3:
  <<: *default
  n_timesteps: 700000
  gamma: 0.995

LunarLanderContinuous-v3:
  <<: *default
  n_timesteps: 300000
  gae_lambda: 0.98
  kfac: true
  cg_max_steps: 2
  cg_damping: 0.02

# Eight noisy actions make long returns noisy.
Ant-v5:
  <<: *default
  gamma: 0.99
  gae_lambda: 0.9

# The zoo's preprocessing for Atari games. The rest is not tuned.
atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  n_envs: 16
  n_steps: 128
