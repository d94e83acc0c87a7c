"""Property tests draw the same examples in every run."""

from hypothesis import settings

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
