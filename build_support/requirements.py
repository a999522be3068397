"""`requirements.py EXTRA` prints the requirements of one of the project's extras.

The Makefile installs extras from this list, because `pip install ".[extra]"` would build again.
"""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    print(*project["optional-dependencies"][sys.argv[1]], sep="\n")
