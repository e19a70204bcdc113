"""The processes of `job run` and `job start`: the command's wrapper, and its recorders."""
