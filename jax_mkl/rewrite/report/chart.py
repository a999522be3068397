"""A bar chart as inline SVG, which a notebook shows without any plotting package."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

_LABEL_WIDTH, _LONGEST_BAR, _VALUE_WIDTH, _LINE = 150, 380, 150, 22


@dataclass(frozen=True)
class Bar:
    label: str
    length: float
    value: str
    colour: str


def bar_chart(bars: Sequence[Bar], title: str) -> str:
    scale = _LONGEST_BAR / (max((bar.length for bar in bars), default=0) or 1)
    lines = (
        f'<g transform="translate({_LABEL_WIDTH} {index * _LINE})">'
        f'<text x="-8" y="15" text-anchor="end">{html.escape(bar.label)}</text>'
        f'<rect y="2" width="{bar.length * scale:.1f}" height="{_LINE - 4}" fill="{bar.colour}"/>'
        f'<text x="{bar.length * scale + 8:.1f}" y="15">{html.escape(bar.value)}</text></g>'
        for index, bar in enumerate(bars)
    )
    # The text takes the page's colour, so that it can be read in a dark theme too.
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" role="img" fill="currentColor" '
        f'width="{_LABEL_WIDTH + _LONGEST_BAR + _VALUE_WIDTH}" height="{len(bars) * _LINE}" '
        f'font-family="sans-serif" font-size="13"><title>{html.escape(title)}</title>'
        f"{''.join(lines)}</svg>"
    )
