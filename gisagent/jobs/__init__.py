"""Recording jobs: totals, DCGM groups, storage and merging."""
