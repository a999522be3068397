"""``python -m jax_mkl`` prints what ``jax_mkl.info()`` gives, and can check the kernels."""

import argparse
import sys

from jax_mkl import info
from jax_mkl.sweep.commands import check


def main() -> None:
    for name, value in info().items():
        if isinstance(value, dict):
            value = ", ".join(f"{key} {count}" for key, count in value.items())
        print(f"{name:<18} {value}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m jax_mkl", description="Show what is installed.")
    parser.add_argument(
        "--check", action="store_true", help="also test the kernels here, in under a minute"
    )
    checks = parser.parse_args().check
    main()
    sys.exit(check() if checks else 0)
