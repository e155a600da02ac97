"""Choosing and calibrating a covariance on held-out rows. Start at `stages`."""
