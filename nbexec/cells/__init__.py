"""What a cell reads and claims, what its job changed, and how that is merged."""
