"""``python -m jax_mkl.sweep``, which ``make sweep`` runs."""

import sys

from jax_mkl.sweep.commands import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
