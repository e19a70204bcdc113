"""NVIDIA's DCGM, versions 3 and 4, through the Python bindings that come with it."""
