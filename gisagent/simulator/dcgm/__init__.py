"""Simulates DCGM's bindings and engines, with their limits and quirks."""
