"""Benchmarks of statistical and numerical error."""
