"""Ctrl-C leaves the state from before a call or after it, wherever it strikes."""

import collections
import contextlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_mkl
from jax_mkl import accelerate, explain
from jax_mkl.rewrite import options
from tests.libraries import library

nnx = library("flax.nnx")

REWRITE = Path(jax_mkl.__file__).parent / "rewrite"
# Whatever writes state, also JAX's current trace, or decides to.
# An interrupt elsewhere reaches these as an exception.
WATCHED = {
    __file__,
    contextlib.__file__,
    *(str(REWRITE / name) for name in ("accelerate.py", "explain.py", "state.py")),
}


def is_watched(frame):
    code = frame.f_code
    if code.co_filename == contextlib.__file__:
        return frame.f_back.f_code.co_filename in WATCHED - {contextlib.__file__}
    return code.co_filename in WATCHED or code.co_name in ("write", "restore", "set_trace")


def run_until(stop, call, state):
    """Interrupts before the visit `stop` to a line. Gives the number of visits to each line."""
    visits = collections.Counter()

    def on_line(frame, event, _):
        if event == "line":
            line = frame.f_code, frame.f_lineno
            visits[line] += 1
            if (line, visits[line]) == stop:
                raise KeyboardInterrupt
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if is_watched(frame) else None)
    try:
        call(state)
    finally:
        sys.settrace(previous)
    return visits


def states_after_interrupts(make, call, read):
    """For an interrupt at the first, the middle and the last visit to each line."""
    call(make())  # Fills the caches, so that all later calls take the same way.
    visits = run_until(None, call, make())
    for line, count in visits.items():
        for visit in {1, (count + 1) // 2, count}:
            state = make()
            with pytest.raises(KeyboardInterrupt) as caught:
                run_until((line, visit), call, state)
            assert options.in_force() is None, "later gradients would be rewritten"
            # As in a terminal, the traceback is still alive, and so is all that it refers to.
            yield read(state), caught.traceback[-2]


def numbers(*values):
    return tuple(float(value) if isinstance(value, jax.Array) else value for value in values)


def make_record():
    return {"total": jnp.float32(1), "log": [], "old": jnp.float32(5)}


def update_record(record):
    record["total"] += 1
    record["log"].append(record["total"] * 2)
    record["new"] = record.pop("old")


def read_record(record):
    return numbers(record["total"], record.get("old"), record.get("new"), *record["log"])


@pytest.mark.parametrize(
    ("call", "allowed"),
    [
        (accelerate(update_record), [(1, 5, None), (2, None, 5, 4)]),
        (lambda record: explain(update_record, record), [(1, 5, None)]),
    ],
    ids=["accelerate", "explain"],
)
def test_plain_state(call, allowed):
    for state, where in states_after_interrupts(make_record, call, read_record):
        assert state in allowed, where


def test_nnx_state():
    class Model(nnx.Module):
        def __init__(self):
            self.mean, self.spare = nnx.BatchStat(jnp.float32(1)), nnx.BatchStat(jnp.float32(7))
            self.steps, self.is_warm = nnx.Variable(0), False

        def __call__(self):
            self.mean[...] += 1
            self.steps.set_value(self.steps.get_value() + 1)
            self.spare = nnx.BatchStat(self.spare[...] + 1)
            self.peak = nnx.Intermediate(self.mean[...] * 2)
            self.is_warm = True

    def read(model):
        state = numbers(*jax.tree.leaves(nnx.state(model)), model.is_warm)
        model()  # Flax refuses this if it takes the model to be under another trace.
        return state

    before, after = (1, 7, 0, False), (2, 4, 8, 1, True)
    for state, where in states_after_interrupts(Model, accelerate(Model.__call__), read):
        assert state in (before, after), where
