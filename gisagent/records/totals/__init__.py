"""A GPU's running totals over snapshots, in constant memory."""
