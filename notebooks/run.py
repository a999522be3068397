"""Execute notebooks: `run.py [--short] [NOTEBOOK ...]`. A cell that raises fails the run."""

import argparse
import os
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, metavar="NOTEBOOK", help="by default, all")
    parser.add_argument("--short", action="store_true", help="use less data, and store nothing")
    options = parser.parse_args()
    os.environ["JAX_MKL_SHORT_NOTEBOOKS"] = str(int(options.short))

    for path in options.paths or sorted(Path(__file__).parent.glob("*.ipynb")):
        start = time.perf_counter()
        notebook = nbformat.read(path, as_version=4)
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        client.execute(cwd=path.parent)
        if not options.short:
            nbformat.write(notebook, path)
        print(f"{path.name} ran in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
