"""Reading the calibration data, once, and checking it."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.serving.int8.sites import Filter
from jax_mkl.serving.int8.statistics import Channels, Range, Statistics
from jax_mkl.serving.int8.survey import Seen, Survey
from jax_mkl.serving.signature import Signature, split_call

# Each holds a trace of the model.
_SURVEYS_KEPT = 32
_WHAT_IT_IS = "freeze: calibration must be an iterable of argument tuples, such as [(x1,), (x2,)]"


class Sample(NamedTuple):
    """A call on which the layers' errors can be measured."""

    survey: Survey
    arrays: Sequence[Any]


def check_calibration(calibration: Any) -> None:
    if calibration is None:
        return
    is_iterable = hasattr(calibration, "__iter__") or hasattr(calibration, "__getitem__")
    if not is_iterable or isinstance(calibration, str | bytes | np.ndarray | jax.Array):
        raise TypeError(f"{_WHAT_IT_IS}, got {type(calibration).__name__}")


def calibrate(
    calibration: Any,
    example: Signature,
    survey_of: Callable[[Signature], Survey],
    watched: Container[Filter],
) -> tuple[Statistics, Sample]:
    """The statistics of the ``watched`` layers, and the first call."""
    statistics, first, survey_of = Statistics(), None, lru_cache(_SURVEYS_KEPT)(survey_of)
    for name, signature, arrays in _calls(calibration):
        try:
            survey = survey_of(signature)
        except Exception as error:
            raise ValueError(
                f"freeze: fn cannot be called with {name}, whose arrays are {_types(signature)} "
                f"where the example's are {_types(example)}: {error}"
            ) from error
        # A loader may fill its buffer again, and the first call is kept.
        arrays = [np.array(each) if isinstance(each, np.ndarray) else each for each in arrays]
        survey.run(arrays, partial(_record, statistics, watched, name))
        first = first or Sample(survey, arrays)
    if first is None:
        raise ValueError(
            "freeze: calibration is empty. Give it at least one tuple of arguments that holds "
            "data, or leave it out to have the scales found at each call"
        )
    return statistics, first


def _calls(calibration: Any) -> Iterator[tuple[str, Signature, list[Any]]]:
    for index, args in enumerate(calibration):
        name = f"calibration[{index}]"
        if not isinstance(args, tuple | list):
            raise TypeError(f"{_WHAT_IT_IS}, but {name} is of type {type(args).__name__}")
        signature, arrays = split_call(args, {})
        if not all(map(is_concrete, arrays)):
            raise TypeError(f"freeze: {name} must hold real data, got {args!r}")
        if not all(map(_is_finite, arrays)):
            raise ValueError(f"freeze: {name} holds NaN or an infinity, which gives no scale")
        if not arrays or any(map(np.size, arrays)):
            yield name, signature, arrays


def is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer)


def _is_finite(array: Any) -> bool:
    dtype = jax.typeof(array).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return True
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.asarray(array, dtype)).all())


def _types(signature: Signature) -> str:
    return f"({', '.join(aval.str_short() for aval in signature.avals)})"


def _record(statistics: Statistics, watched: Container[Filter], name: str, seen: Seen) -> None:
    if seen.site.filter not in watched or not seen.x.size:
        return
    with np.errstate(invalid="ignore"):
        x, y = Channels.of(np.asarray(seen.x, np.float32)), Range.of(np.asarray(seen.y, np.float32))
    for part, extremes in ("input", x.range), ("result", y):
        if not np.isfinite(extremes).all():
            raise ValueError(
                f"freeze: on {name}, the {part} of layer {seen.number} holds NaN or an infinity, "
                "which gives no scale. If it should, name that layer in keep_float"
            )
    statistics.add(seen.site.use, x, seen.site.result, y)
