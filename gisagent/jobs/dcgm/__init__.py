"""DCGM's groups and job statistics around a recording."""
