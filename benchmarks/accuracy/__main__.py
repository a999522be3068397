"""The command line. It exits with 1 if a target is missed."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

import jax_mkl
from benchmarks.accuracy import peer
from benchmarks.accuracy.cases import CASES, Case
from benchmarks.accuracy.distance import Distance, distance
from benchmarks.report import hardware, markdown_table

FLOAT32_TOLERANCE = 1e-4
MODES = {
    "float32": "freeze, float32",
    "calibrated": "freeze, int8, calibrated",
    "uncalibrated": "freeze, int8, at each call",
}
ONNX_RUNTIME = "ONNX Runtime"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy", description="Compare outputs on pretrained models."
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=list(CASES), default=list(CASES), help="(all)")
    add("--modes", nargs="*", choices=list(MODES), default=list(MODES), help="of freeze (all)")
    add("--peer-python", default=sys.executable, metavar="PATH", help="has ONNX Runtime, PyTorch")
    add("--output", type=Path, default="build/benchmarks", metavar="DIR", help="(%(default)s)")
    return parser


def _measure(case: Case, modes: Sequence[str], peer_python: str) -> dict[str, Distance]:
    theirs = case.onnxruntime_outputs(peer_python)
    outputs = {f"{ONNX_RUNTIME}, {variant}": each for variant, each in theirs.items()}
    for mode in modes:
        frozen = jax_mkl.freeze(
            case.function,
            *case.inputs[0],
            dtype=None if mode == "float32" else np.int8,
            calibration=case.calibration if mode == "calibrated" else None,
        )
        outputs[MODES[mode]] = case.outputs(frozen)
    return {label: distance(each, case.stock_outputs) for label, each in outputs.items()}


def misses(distances: Mapping[str, Distance]) -> Iterator[str]:
    """ONNX Runtime is held to the float32 tolerance too, which shows that its model is the same."""
    theirs = [each for label, each in distances.items() if f"{ONNX_RUNTIME}, int8" in label]
    closest = min(each.relative_error for each in theirs)
    for label, each in distances.items():
        if label.endswith(peer.FLOAT32):
            if not each.largest_error <= FLOAT32_TOLERANCE:
                yield f"{label} is not within {FLOAT32_TOLERANCE:g} of the largest output."
        elif label in MODES.values() and not each.relative_error <= closest:
            yield f"{label} has a greater relative error than {ONNX_RUNTIME}'s closest int8."


def _table(case: Case, distances: Mapping[str, Distance]) -> str:
    titles = "Largest error", "Relative error", "Mean cosine", "Least cosine", "Same top class"
    lines = [["Against stock JAX", *titles]]
    for label, each in distances.items():
        errors = f"{each.largest_error:.2e}", f"{each.relative_error:.2e}"
        cosines = f"{each.mean_cosine:.5f}", f"{each.least_cosine:.5f}"
        lines.append([label, *errors, *cosines, f"{each.same_top} of {len(case.inputs)}"])
    return markdown_table([line if case.classifies else line[:-1] for line in lines])


def main() -> bool:
    options = _parser().parse_args()
    parts, figures, missed = ["# Accuracy on pretrained models", f"{hardware()}."], {}, False
    for case in map(CASES.get, options.models):
        distances = _measure(case, options.modes, options.peer_python)
        notes = [f"- {miss}" for miss in misses(distances)]
        section = [f"## {case.checkpoint}", _table(case, distances), "\n".join(notes)]
        parts.append("\n\n".join(filter(None, section)))
        print(parts[-1], end="\n\n", flush=True)
        figures[case.checkpoint] = {label: asdict(each) for label, each in distances.items()}
        missed |= bool(notes)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "accuracy.md").write_text("\n\n".join(parts) + "\n")
    (options.output / "accuracy.json").write_text(json.dumps(figures, indent=1) + "\n")
    return missed


if __name__ == "__main__":
    sys.exit(int(main()))
