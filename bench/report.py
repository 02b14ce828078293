"""This module defines a benchmark's rows, their summaries, and the table that ends a run."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple

FASTEST = "the fastest"


class Row(NamedTuple):
    """A row is one benchmark case, with the time of opkernels and the time of each peer.

    A peer whose name starts with "our" is a baseline from opkernels itself. Any other is a rival.
    """

    device: str
    group: str  # The rows of a group are averaged together.
    name: str
    kernel: str
    amount: float  # the work done, such that amount / seconds is in `unit`
    unit: str
    seconds: float | None  # None for a plain amount, such as a size
    peers: dict  # name -> seconds
    roof: float | None = None  # the measured peak or copy bandwidth, in `unit`

    @property
    def rate(self):
        return self.amount / (self.seconds or 1)

    @property
    def ratios(self):
        """Return the speed-up over each peer, headline figure first. Above 1, opkernels wins."""
        ratios = {peer: seconds / self.seconds for peer, seconds in self.peers.items()}
        rivals = {peer: ratio for peer, ratio in ratios.items() if not peer.startswith("our")}
        return ({FASTEST: min(rivals.values())} if len(rivals) > 1 else {}) | rivals | ratios

    @property
    def ratio(self):
        """Return the speed-up over the fastest rival, or else over the first baseline."""
        return next(iter(self.ratios.values()), None)


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def means(rows):
    """Return, for each peer, the geometric mean of the ratios and the number of rows that it ran.

    As in `Row.ratios`, the first entry is the headline figure.
    """
    ratios = defaultdict(list)
    for row in rows:
        for peer, ratio in row.ratios.items():
            ratios[peer].append(ratio)
    if FASTEST in ratios:  # A rival that was alone in running a row is that row's fastest.
        ratios[FASTEST] = [row.ratio for row in rows]
    peers = sorted(ratios, key=lambda peer: (peer != FASTEST, peer.startswith("our")))
    return {peer: (geometric_mean(ratios[peer]), len(ratios[peer])) for peer in peers}


def worst_first(rows):
    """Return the rows that count towards the group's headline mean, lowest ratio first."""
    first = next(iter(means(rows)), None)
    compared = [row for row in rows if first == FASTEST or first in row.peers]
    return sorted(compared, key=lambda row: row.ratio)


def lines(rows):
    groups = grouped(rows, lambda row: f"{row.device}: {row.group}")
    for group, members in groups.items():
        yield group
        width = max(len(row.name) for row in members)
        for row in members:
            ratios = "".join(f"  {ratio:5.2f}× {peer}" for peer, ratio in row.ratios.items())
            speed = f"{(row.seconds or 0) * 1e6:10.1f} µs {row.rate:10.1f} {row.unit}"
            yield f"  {row.name:{width}} {speed}{ratios}  [{row.kernel}]"
    yield "geometric means"
    for group, members in groups.items():
        rate = geometric_mean(row.rate for row in members)
        yield f"  {group}: {rate:.1f} {members[0].unit} over {len(members)} rows"
        for peer, (mean, _) in means(members).items():
            yield f"    {mean:.2f}× {peer}"
        for row in worst_first(members)[:1]:
            yield f"    worst: {row.ratio:.2f}× on {row.name}"
