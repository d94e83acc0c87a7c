"""SciPy: its objects pickle themselves, so only the effects of its calls need telling."""

from typing import Any

WRAPS_SETTERS = True
CALLS = {
    "writes": "eliminate_zeros setdiag sort_indices sum_duplicates",
    "writes_arguments": r"overwrite_\w+=",
    "gives_own_part": "tocsr tocsc",
    "draws_from_numpy": "rvs bootstrap",
}
_MOST_COMPARED = 50_000


def normal_form(value: Any) -> Any:
    """Return a sparse array's content. Reading one may sort its entries, and add up those of one place."""
    if not type(value).__module__.startswith("scipy.sparse.") or not hasattr(value, "tocsr"):
        return None
    if value.nnz > _MOST_COMPARED or value.ndim != 2 or value.shape[0] > _MOST_COMPARED:
        return value.shape
    rows = value.copy().tocsr()
    rows.sum_duplicates()
    return rows.shape, rows.data, rows.indices.astype(int), rows.indptr.astype(int)
