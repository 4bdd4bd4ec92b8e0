# The zoo's default entry on every task, so that Ant's own entry is not used.
default:
  policy: MlpPolicy
  n_timesteps: 1000000
  n_envs: 4
