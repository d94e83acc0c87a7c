"""What goes to a function's job and what comes back. `messages` defines both.

client -> packing -> CallInput -> worker.call (with `batch` for a `map`) -> CallResult -> results
"""
