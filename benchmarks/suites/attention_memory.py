"""How the peak memory of attention with its gradients grows with ten times the length."""

from benchmarks.suite import Results, Suite
from benchmarks.suites._attention import PEERS, Attention
from benchmarks.suites._one_line import ENABLE

# With two heads, stock JAX's matrices of scores still fit a laptop: each is 839 MB.
SHORT, LONG = (Attention(1, length, 2, 64) for length in (1024, 10240))


def _growth(results: Results) -> list[str]:
    short, long = (results.get(row.name, {}) for row in (SHORT, LONG))
    return [
        f"{peer.label}: {after / before:.1f}x the memory for 10x the length."
        for peer in PEERS
        if peer.name in short and peer.name in long
        if (before := short[peer.name].peak_bytes) and (after := long[peer.name].peak_bytes)
    ]


SUITE = Suite(
    "Attention with its gradients, at two lengths",
    [SHORT, LONG],
    peers=PEERS,
    footprint=True,
    notes=_growth,
    ours=ENABLE,
)
