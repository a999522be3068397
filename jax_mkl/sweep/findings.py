"""What a sweep found, and its report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_FAILURES_SHOWN = 20


class Implementation(NamedTuple):
    operation: str
    dtype: str
    name: str


@dataclass(frozen=True)
class Failure:
    isa: str
    index: int
    case: str
    faults: Sequence[str] = ()


@dataclass
class Findings:
    cases: Counter[str] = field(default_factory=Counter)  # By instruction set.
    failures: list[Failure] = field(default_factory=list)
    runs: Counter[Implementation] = field(default_factory=Counter)
    kinds: defaultdict[Implementation, set[str]] = field(default_factory=lambda: defaultdict(set))
    failed_trials: set[str] = field(default_factory=set)

    def add_case(
        self, case: Failure, runs: Sequence[Any] = (), failed_trials: Sequence[str] = ()
    ) -> None:
        """A case with no faults has passed."""
        self.cases[case.isa] += 1
        self.failures += [case] * bool(case.faults)
        self.failed_trials.update(failed_trials)
        for (*names, kinds), count in runs:
            self.runs[Implementation(*names)] += count
            self.kinds[Implementation(*names)].update(kinds)

    def merge(self, other: "Findings") -> None:
        self.cases += other.cases
        self.failures += other.failures
        self.runs += other.runs
        self.failed_trials |= other.failed_trials
        for implementation, kinds in other.kinds.items():
            self.kinds[implementation] |= kinds

    @property
    def clean(self) -> bool:
        return self.cases.total() > 0 and not self.failures

    def reached(self) -> Iterator[str]:
        """A line for each implementation, with oneDNN's kinds of shape."""
        for implementation, count in sorted(self.runs.items()):
            operation, dtype, name = implementation
            kinds = " ".join(sorted(self.kinds[implementation]))
            yield f"  {operation:<18} {dtype:<9} {name:<40} {count:>7}  {kinds}".rstrip()

    def unreached(self, allow_list: Sequence[Any]) -> Iterator[str]:
        """A line for each entry of the list that these cases do not bear out in full."""
        for *names, kinds in allow_list:
            implementation = Implementation(*names)
            missing = set(kinds) - self.kinds.get(implementation, set())
            if implementation not in self.runs or missing:
                yield f"  {' '.join(implementation)}  {' '.join(sorted(missing))}".rstrip()

    def reached_briefly(self) -> str:
        return ", ".join(sorted({implementation.name for implementation in self.runs}))

    def verdict(self, replay: str) -> Iterator[str]:
        """``replay`` is the command that repeats a case, less the options that name it."""
        if self.failed_trials:
            yield "oneDNN failed these trials, so another kernel ran. Please report them:"
            yield from (f"  {trial}" for trial in sorted(self.failed_trials))
        for failure in self.failures[:_MOST_FAILURES_SHOWN]:
            yield f"FAILED {replay} --isa {failure.isa} --case {failure.index}"
            yield from (f"  {line}" for line in (failure.case, *failure.faults))
        yield "Cases: " + ", ".join(f"{count} with {isa}" for isa, count in self.cases.items())
        yield f"{self.cases.total() - len(self.failures)} passed, {len(self.failures)} failed"
