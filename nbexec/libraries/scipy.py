"""SciPy: its objects pickle themselves, so only the effects of its calls need telling."""

WRAPS_SETTERS = True
CALLS = {
    "writes": "eliminate_zeros setdiag sort_indices sum_duplicates",
    "writes_arguments": r"overwrite_\w+=",
    "gives_own_part": "tocsr tocsc",
    "draws_from_numpy": "rvs bootstrap",
}
