"""Simulates a GPU node from a description, in place of NVIDIA's libraries."""
