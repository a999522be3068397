"""`get_python.py VERSION PREFIX` installs a Python from conda-forge, for a CI host without it."""

import asyncio
import sys

import rattler


async def install(version: str, prefix: str) -> None:
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [f"python {version}.*"], virtual_packages=system)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
