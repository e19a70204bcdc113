"""What the commands that load GPUs share: run-stress, bench, gis, and parts of list."""
