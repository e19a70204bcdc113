"""Pure functions that match the GPU numberings of all sources, and select GPUs by them."""
