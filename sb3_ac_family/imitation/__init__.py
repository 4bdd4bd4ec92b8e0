"""Fitting a policy to a teacher: a log, a function of one observation, or a trained model."""
