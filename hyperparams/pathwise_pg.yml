# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 100000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 10000

MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 30000

LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 200000
