"""The lowest versions that pyproject.toml allows, as pins. `python -m tests.support.lowest` prints them."""

import re
from pathlib import Path


def pins():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    required = re.search(r"^dependencies = \[(.*?)^\]", project, re.MULTILINE | re.DOTALL)[1]
    return [f"{name}=={version}" for name, version in re.findall(r'"([\w-]+)>=([\d.]+)', required)]


if __name__ == "__main__":
    print(*pins())
