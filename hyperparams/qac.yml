# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 300000
  n_envs: 8
  n_steps: 32
