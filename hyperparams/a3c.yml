# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default. Each env gets a process.

default:
  policy: MlpPolicy
  n_timesteps: 500000
  n_envs: 2

# The zoo's preprocessing for Atari games. The rest is not tuned.
atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  n_envs: 8
  n_steps: 20
  learning_rate: 0.0003
