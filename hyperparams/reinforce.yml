# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 600000
  n_envs: 4
  n_steps: 128
