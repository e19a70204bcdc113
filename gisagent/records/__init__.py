"""Job records: totals, the energy share, the merge and the store. Nothing here uses a driver."""
