"""This node, opened from the settings: its map and its snapshots, under deadlines."""
