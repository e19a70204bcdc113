"""A node described by data, standing in for the vendor's libraries."""
