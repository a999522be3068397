"""`requirements.py EXTRA` prints a requirements file for one of the project's extras.

The Makefile installs extras from this list, because `pip install ".[extra]"` would build again.
"""

import sys
import tomllib
from pathlib import Path

# A later Python needs wheels that are newer than the constraints allow.
NEWEST_CONSTRAINED_PYTHON = (3, 14)

if __name__ == "__main__":
    extra = sys.argv[1]
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    print(*project["optional-dependencies"][extra], sep="\n")
    # The peers have an environment of their own, and are measured at their newest.
    if extra != "peers" and sys.version_info[:2] <= NEWEST_CONSTRAINED_PYTHON:
        print("--constraint", Path("build_support/constraints.txt").resolve().as_uri())
