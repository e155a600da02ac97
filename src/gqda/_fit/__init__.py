"""Fitting: from training rows to the parameters of a model."""
