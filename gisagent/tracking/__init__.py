"""The jobs that the daemon finds on its node or is told of."""
