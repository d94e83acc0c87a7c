"""Values to bytes and back. Stored pickles name the `rebuild_*` and `fill_*` functions: those never move."""
