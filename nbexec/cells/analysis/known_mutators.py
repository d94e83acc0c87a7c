"""What well-known functions and methods do to their arguments."""

from __future__ import annotations


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Methods that put their arguments into the object.
STORING = _words("add append appendleft extend extendleft insert setdefault update __setitem__")
WRITING = STORING | _words("""
    clear difference_update discard intersection_update move_to_end pop popitem popleft remove reverse rotate
    sort subtract symmetric_difference_update __delitem__ __iadd__ __imul__ __ior__ __setattr__
    fill itemset partition put resize setfield setflags isetitem backward
    eliminate_zeros setdiag sort_indices sum_duplicates
    drop_in_place insert_column replace_column scatter ito ito_base_units ito_reduced_units
""")
# In some libraries these give a new value, so they do not count where that is used.
WRITING_UNLESS_USED = _words("add partition scatter shuffle sort subtract")
WRITING_FIRST_ARGUMENT = _words("""
    shuffle heapify heappop heappush heappushpop heapreplace insort insort_left insort_right
    setattr delattr setitem delitem iadd at copyto fill_diagonal place put put_along_axis putmask
""")

# The result may be the object itself, or part of it.
PART_METHODS = _words("""
    get pop popitem popleft setdefault __getitem__ diagonal ravel reshape squeeze swapaxes transpose view
    contiguous cpu detach expand flatten float narrow numpy permute select t to to_numpy unsqueeze tocsr tocsc
""")
PART_FUNCTIONS = _words("""
    choice getattr max min next vars asanyarray asarray ascontiguousarray as_strided as_tensor atleast_1d
    atleast_2d expand_dims flip fliplr flipud from_numpy frombuffer memoryview moveaxis nditer
    ravel reshape squeeze swapaxes transpose
""")
# The result is a new container of the same items.
COPY_METHODS = _words("chunk copy keys split unbind values")
COPY_FUNCTIONS = _words("""
    array_split chain copy cycle deque dict filter hsplit islice iter list reversed sample set sorted split
    tqdm tuple vsplit OrderedDict
""")
# The result has tuples of the items.
PAIR_METHODS = _words("items")
PAIR_FUNCTIONS = _words("combinations enumerate pairwise permutations product zip zip_longest")

# Their string arguments name variables.
READING_STRINGS = _words("eval evaluate exec sql sqldf timeit")
