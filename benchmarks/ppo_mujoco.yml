# SB3's defaults, which are the settings of Schulman et al. (2017), with the zoo's normalisation for MuJoCo.
# For speed, eight envs share the 2,048 steps of a rollout, and a batch has 256 rows in place of 64.
default:
  policy: MlpPolicy
  n_timesteps: 1000000
  normalize: true
  n_envs: 8
  n_steps: 256
  batch_size: 256
