"""The builtin engine: gisagent's own kernels, which need only the driver."""
