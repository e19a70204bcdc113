"""NVML, through nvidia-ml-py. This runs in the collector child only."""
