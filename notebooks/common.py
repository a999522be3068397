"""What the notebooks share. Importing it also makes `examples/` and `benchmarks` importable."""

import os
import sys
from pathlib import Path

import matplotlib.pyplot as plt

import jax_mkl

_ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(_ROOT / "examples"), str(_ROOT)]

# The same code and checks on less data, so its times mean little.
SHORT = os.environ.get("JAX_MKL_SHORT_NOTEBOOKS") == "1"

STOCK, OURS, OTHER = "#7f7f7f", "#d95f02", "#1f78b4"


def set_style():
    plt.rcParams.update({"figure.dpi": 80, "axes.spines.top": False, "axes.spines.right": False})


def describe_machine():
    from benchmarks.process import processor_name

    facts = jax_mkl.info()
    print(f"{facts['cores']} cores of {processor_name()}, {facts['instruction_set']}")
    print(f"jax {facts['jax']}, jax_mkl {facts['jax_mkl']}, oneDNN {facts['onednn']}")


def bars(axis, values, labels, colours, **settings):
    """One labelled horizontal bar for each entry of the dictionary `values`, from the top down."""
    drawn = axis.barh(list(values), list(values.values()), color=colours)
    axis.bar_label(drawn, labels, padding=4)
    axis.margins(x=0.3)
    axis.yaxis.set_inverted(True)
    axis.set(**settings)
