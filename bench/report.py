"""The table that ends a benchmark run."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple

import pytest

ROWS = pytest.StashKey()


class Row(NamedTuple):
    group: str  # rows of a group are averaged
    name: str
    kernel: str
    amount: float  # of work, such that amount / seconds is in `unit`
    unit: str
    seconds: float
    peers: dict  # name -> seconds
    others: dict = {}  # noqa: RUF012  # our other kernels' seconds, with --best-kernel

    @property
    def rate(self):
        return self.amount / self.seconds

    @property
    def ratios(self):
        return {peer: seconds / self.seconds for peer, seconds in self.peers.items()}


def lines(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    for group, members in groups.items():
        yield group
        width = max(len(row.name) for row in members)
        for row in members:
            ratios = "".join(f"  {ratio:5.2f}× {peer}" for peer, ratio in row.ratios.items())
            speed = f"{row.seconds * 1e6:10.1f} µs {row.rate:10.1f} {row.unit}"
            yield f"  {row.name:{width}} {speed}{ratios}  [{row.kernel}]"
    yield "geometric means"
    for group, members in groups.items():
        rate = geometric_mean(row.rate for row in members)
        yield f"  {group}: {rate:.1f} {members[0].unit} over {len(members)} rows"
        for peer in dict.fromkeys(peer for row in members for peer in row.peers):
            ratios = {row.name: row.ratios[peer] for row in members if peer in row.peers}
            worst = min(ratios, key=ratios.get)
            mean = geometric_mean(ratios.values())
            yield f"    {mean:.2f}× {peer}; worst {ratios[worst]:.2f}× on {worst}"
