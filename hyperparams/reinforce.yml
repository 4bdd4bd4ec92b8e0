# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 600000
  n_envs: 4

# The zoo's preprocessing for Atari games. The rest is not tuned.
atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  n_envs: 8
  learning_rate: 0.0003
