# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 300000
  n_envs: 8

# The zoo's preprocessing for Atari games. The rest is not tuned.
atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  n_envs: 16
  n_steps: 16
  learning_rate: lin_0.0003
