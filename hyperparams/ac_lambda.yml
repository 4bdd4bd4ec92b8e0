# Entries for rl-zoo3. Whatever an entry leaves out is the constructor's default.

default:
  policy: MlpPolicy
  n_timesteps: 200000

# Linear functions of tile-coded features, with the book's plain gradient steps.
# The entropy bonus keeps the policy from settling on the first way up that it finds.
MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 200000
  gamma: 1.0
  gae_lambda: 0.8
  ent_coef: 0.3
  learning_rate: lin_0.01
  critic_learning_rate: 0.03
  policy_kwargs: "dict(net_arch=[],
                       features_extractor_class=__import__('sb3_ac_family').TileCoding,
                       optimizer_class=th.optim.SGD)"

# The zoo's preprocessing for Atari games. The rest is not tuned.
atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10000000
  critic_learning_rate: 0.0001
