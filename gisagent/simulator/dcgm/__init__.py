"""Stand-ins for DCGM's bindings and its engines, with their limits and quirks."""
