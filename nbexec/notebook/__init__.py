"""What `%load_ext nbexec` adds to a kernel: the magics, the gate before plain cells, and the cards.

    %%submit: magics -> flags, sweeps -> submitting -> rejoining, or a new job -> session, present
    a plain cell: gate -> session (merges what has ended) -> waits (for what the cell needs)

`extension` installs these. `present` picks among the `widgets`, and `attaching` takes on older jobs.
"""
