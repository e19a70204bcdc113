"""A report as text, JSON, CSV, HTML or dcgmi's table."""
