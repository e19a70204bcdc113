"""Adapters over the vendor's libraries and files, and the table of readings."""
