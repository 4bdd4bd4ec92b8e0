# The settings of Schulman et al. (2017), which are SB3's defaults, with the zoo's normalisation for MuJoCo.
# Eight envs share the 2,048 steps of a rollout, which makes acting cheaper.
default:
  policy: MlpPolicy
  n_timesteps: 1000000
  normalize: true
  n_envs: 8
  n_steps: 256
