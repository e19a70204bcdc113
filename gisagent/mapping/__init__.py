"""Pure functions that join the numberings and select from them."""
