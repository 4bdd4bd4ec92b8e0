# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 100000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 10000

# Only noise that keeps its direction for a while finds the flag.
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 30000
  learning_rate: 0.001
  noise_type: ornstein-uhlenbeck
  noise_std: 1.0
  n_steps: 5
  learning_starts: 10000
  train_freq: 10
  gradient_steps: 3
  policy_kwargs: {n_critics: 1}

LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 200000
  learning_rate: lin_0.001
  learning_starts: 5000
  noise_std: 0.2
  n_steps: 5
  target_update_interval: 50
  train_freq: 8
  gradient_steps: 3
  policy_kwargs: {n_critics: 1}
