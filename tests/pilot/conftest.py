import pytest

import nbexec


@pytest.fixture
def start(store_dir):
    """Makes pilots, and cancels them when the test ends."""
    made = []

    def start(name="p", **options):
        made.append(nbexec.Pilot(name, **options))
        return made[-1]

    yield start
    for pilot in made:
        pilot.cancel()
