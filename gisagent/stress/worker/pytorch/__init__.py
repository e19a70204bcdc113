"""The torch engine: checked matrix products, and its own memory test and copies."""
