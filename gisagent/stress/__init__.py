"""Stress runs and benchmarks: jobs with a verdict."""
