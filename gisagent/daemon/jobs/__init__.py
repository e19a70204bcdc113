"""The jobs that the daemon finds or is told of: their shares of the GPUs, and their records."""
