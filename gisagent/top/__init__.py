"""`gisagent top`: a live view of the GPUs and their processes."""
