"""Values to bytes and back, and the surroundings that a job needs to read them."""
