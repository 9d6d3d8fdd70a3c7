"""Fitting a step model to the results of serving benchmarks."""
