"""Attributes a process to its user, Slurm job, pod or container."""
