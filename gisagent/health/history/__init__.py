"""What each card has been through, kept by its UUID."""
