"""Checks of this node and of gisagent's own set-up."""
