"""The benchmark harness catches wrong results and gets its arithmetic right."""

import json
import textwrap

import numpy as np
import pytest

from benchmarks.harness import BenchmarkError, Harness, Settings, check_equal
from benchmarks.report import Report, speedups
from benchmarks.suite import JAX_MKL, PYTORCH, XLA, Measurement, Suite, load_suite, suite_modules

EXPECTED = np.array([100, 1, 0, -np.inf, np.nan], np.float32)


def changed(index, value):
    array = EXPECTED.copy()
    array[index] = value
    return array


def test_check_allows_rounding_and_matching_non_finite_values():
    check_equal([EXPECTED.copy()], [EXPECTED], 0)
    check_equal([changed(2, 5e-4)], [EXPECTED], 1e-5)


@pytest.mark.parametrize(
    "actual",
    [
        [changed(2, 2e-3)],
        [changed(1, np.nan)],
        [changed(3, np.finfo(np.float32).min)],
        [changed(3, np.inf)],
        [changed(4, 0)],
        [EXPECTED[None]],
        [EXPECTED.astype(np.float64)],
        [EXPECTED, EXPECTED],
        [],
    ],
)
def test_check_refuses(actual):
    with pytest.raises(BenchmarkError):
        check_equal(actual, [EXPECTED], 1e-5)


RESULTS = {
    "a": {"jax_mkl": Measurement([0.001, 0.002, 0.9]), "xla": Measurement([0.064])},
    "b": {
        "jax_mkl": Measurement([0.004]),
        "xla": Measurement([0.002]),
        "pytorch": Measurement([0.012]),
    },
}


def test_speedups_are_ratios_of_medians_over_shared_rows():
    ratios = speedups(RESULTS)
    assert set(ratios) == {"xla", "pytorch"}
    assert ratios["xla"].by_row == pytest.approx({"a": 32, "b": 0.5})
    assert ratios["xla"].geometric_mean == pytest.approx(4)
    assert (ratios["xla"].worst, ratios["xla"].worst_row) == (0.5, "b")
    assert ratios["pytorch"].geometric_mean == pytest.approx(3)


def test_table_and_json_show_the_ratios():
    peers = [JAX_MKL, XLA, PYTORCH]
    report = Report(Suite("Title", [], peers), peers, {}, Settings(), {"default": RESULTS})
    lines = [line.split("|")[1:-2] for line in report.markdown().splitlines() if "|" in line]
    assert [[cell.strip() for cell in line] for line in lines[2:]] == [
        ["a", "2.00", "64.0 (32.0x)", "-"],
        ["b", "4.00", "2.00 (0.500x)", "12.0 (3.00x)"],
        ["**Geometric mean**", "", "**4.00x**", "**3.00x**"],
        ["Worst row", "", "0.500x", "3.00x"],
    ]
    run = json.loads(json.dumps(report.as_json()))["allocators"]["default"]
    assert run["rows"]["a"]["jax_mkl"]["seconds"] == 0.002
    assert run["speedups"]["xla"]["geometric_mean"] == pytest.approx(4)


@pytest.mark.parametrize("module", suite_modules().values())
def test_suite_rows_have_distinct_names_and_a_method_for_each_peer(module):
    suite = load_suite(module)
    assert len({row.name for row in suite.rows}) == len(suite.rows) > 0
    assert all(callable(getattr(row, peer.builder)) for row in suite.rows for peer in suite.peers)


TOY_SUITE = """
    import os
    from dataclasses import dataclass

    import numpy as np

    from benchmarks.suite import Peer, Suite, Task

    @dataclass
    class Row:
        name: str
        tolerance: float = 0

        def first(self):
            print("a library's chatter")
            return [Task(lambda: np.arange(4), lambda y: [y], os.environ["MALLOC_ARENA_MAX"])]

        def second(self):
            if self.name == "crash":
                raise RuntimeError("no such kernel")
            return [Task(lambda: np.arange(4) + (self.name == "wrong"), lambda y: [y])]

    SUITE = Suite("Toy", [Row("right"), Row("wrong"), Row("crash")], [
        Peer("first", "First", "first", "numpy"),
        Peer("second", "Second", "second", "numpy"),
        Peer("absent", "Absent", "second", "no_such_framework", optional=True),
    ])
"""


@pytest.fixture
def measure(tmp_path, monkeypatch):
    (tmp_path / "toy_suite.py").write_text(textwrap.dedent(TOY_SUITE))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    suite = load_suite("toy_suite")

    def measure(name):
        harness = Harness("toy_suite", suite.peers, Settings(seconds=0.01, turns=2))
        return harness.measure([row for row in suite.rows if row.name == name], "tuned")[name]

    return measure


def test_peers_are_checked_and_timed_and_an_absent_one_is_skipped(measure, capsys):
    measurements = measure("right")
    assert [len(m.turn_seconds) for m in measurements.values()] == [2, 2]
    assert measurements["first"].detail == "1"  # the allocator's settings reached the process
    assert measurements["second"].checked_against == "first"
    assert "Skipping Absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "message"), [("wrong", "second disagrees with first"), ("crash", "no such kernel")]
)
def test_a_wrong_or_failing_peer_stops_the_run(measure, row, message):
    with pytest.raises(BenchmarkError, match=message):
        measure(row)
