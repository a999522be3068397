"""Which of a program's activations are bytes, and in what coding.

Values that are joined by ops which only pick bytes form a region, which has one coding. A region
is in bytes only if all that makes it can write bytes and all that reads it can take them. So there
is never a pass that only converts: a layer rounds its own input, and writes floats where needed.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass

from jax_mkl.ops.int8.between import Coding
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.serving.int8.coded import example_axes
from jax_mkl.serving.int8.links import Link, link_of
from jax_mkl.serving.int8.sites import Filter, Site
from jax_mkl.serving.int8.statistics import Range, Statistics
from jax_mkl.serving.staging import Scope


@dataclass(frozen=True)
class Regions:
    codings: Mapping[Value, Coding]  # Of the values that are bytes.
    links: Mapping[Node, Link]  # Those that run on bytes.


def find_regions(
    scope: Scope, layers: Mapping[Node, Site], statistics: Statistics, ranging: Container[Filter]
) -> Regions:
    """``layers`` are those in int8. The ``ranging`` ones take floats, and find their ranges."""
    ranges, links = _ranges_and_links(scope, layers, statistics)

    def takes_bytes(user: Node, value: Value) -> bool:
        if site := layers.get(user):
            is_input = value is site.layer.x
            return value is not site.layer.terms[0] and not (is_input and site.filter in ranging)
        return user in links and value in links[user].inputs

    region_of = _joined(ranges, links)
    # A region's range is that of the values which leave it. It may clip the others, as a ReLU does.
    leaving: dict[Value, Range] = defaultdict(Range)
    for value, reach in ranges.items():
        if not value.users or any(u not in links or links[u].computes for u in value.users):
            leaving[region_of[value]] = Range.union([leaving[region_of[value]], reach])

    in_bytes = {region for region, reach in leaving.items() if reach.width}
    in_bytes -= {region_of[v] for v in ranges if not all(takes_bytes(u, v) for u in v.users)}
    computing = {link for link in links.values() if link.computes}
    while stranded := [link for link in computing if not _can_run(link, region_of, in_bytes)]:
        computing.difference_update(stranded)
        in_bytes -= {region_of[v] for link in stranded for v in (*link.inputs, *link.outputs)}

    codings = {v: leaving[region].coding() for v, region in region_of.items() if region in in_bytes}
    running = {node: link for node, link in links.items() if all(v in codings for v in link.inputs)}
    return Regions(codings, running)


def _ranges_and_links(
    scope: Scope, layers: Mapping[Node, Site], statistics: Statistics
) -> tuple[dict[Value, Range], dict[Node, Link]]:
    """The values that could be bytes, as far as their makers are concerned."""
    measured = {site.layer.x: statistics.range_of_input(site.use) for site in layers.values()}
    ranges: dict[Value, Range] = {}
    links: dict[Node, Link] = {}
    axes: dict[Value, int] = {}  # Along how many of its first axes each has examples.
    for node in scope.nodes:
        if site := layers.get(node):
            if reach := measured.get(node.output) or statistics.range_of_result(site.result):
                ranges[node.output] = reach
                axes[node.output] = example_axes(site.layer.geometry.leading(node.output.shape))
        elif node not in links and any(value in ranges for value in node.inputs):
            link = link_of(node, scope)
            if link is None or not all(value in ranges for value in link.inputs):
                continue
            if (count := max(axes[value] for value in link.inputs)) <= link.untouched:
                links.update(dict.fromkeys(link.nodes, link))
                reach = link.reach(ranges[value] for value in link.inputs)
                for value in link.outputs:
                    ranges[value], axes[value] = measured.get(value) or reach, count
    return ranges, links


def _joined(values: Mapping[Value, Range], links: Mapping[Node, Link]) -> dict[Value, Value]:
    """For each value, the one that stands for its region."""
    parents = {value: value for value in values}

    def root(value: Value) -> Value:
        while parents[value] is not value:
            parents[value] = value = parents[parents[value]]
        return value

    for link in links.values():
        if not link.computes:
            for value in (*link.inputs, *link.outputs):
                parents[root(value)] = root(link.inputs[0])
    return {value: root(value) for value in values}


def _can_run(link: Link, region_of: Mapping[Value, Value], in_bytes: Container[Value]) -> bool:
    """A pool may write floats. To round the operands of a sum in floats would gain nothing."""
    needed = (*link.inputs, *link.outputs) if link.computes == "add" else link.inputs
    return all(region_of[value] in in_bytes for value in needed)
