# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default. Each env gets a process.

default:
  policy: MlpPolicy
  n_timesteps: 500000
  n_envs: 2
