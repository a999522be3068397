"""Print the project's requirements with those of the named extras.

The Makefile installs extras from this list, because `pip install ".[extra]"` would build again.
"""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    extras = (line for name in sys.argv[1:] for line in project["optional-dependencies"][name])
    print(*project["dependencies"], *extras, sep="\n")
