"""Pure functions that explain a report."""
