"""A drop-in for dcgm-exporter: its metrics, its counters file and its variables."""
