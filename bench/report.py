"""A benchmark's rows, their summaries, and the table that ends a run."""

from collections import defaultdict
from statistics import geometric_mean
from typing import NamedTuple

FASTEST = "the fastest"


class Row(NamedTuple):
    device: str
    group: str  # rows of a group are averaged
    name: str
    kernel: str
    amount: float  # of work, such that amount / seconds is in `unit`
    unit: str
    seconds: float | None  # None for a plain amount, such as a size
    peers: dict  # name -> seconds. A name that starts with "our" is a yardstick, and no rival.
    roof: float | None = None  # the measured peak or copy bandwidth, in `unit`

    @property
    def rate(self):
        return self.amount / (self.seconds or 1)

    @property
    def ratios(self):
        """Above 1 we are faster. The first is the one that counts."""
        ratios = {peer: seconds / self.seconds for peer, seconds in self.peers.items()}
        rivals = {peer: ratio for peer, ratio in ratios.items() if not peer.startswith("our")}
        return ({FASTEST: min(rivals.values())} if len(rivals) > 1 else {}) | rivals | ratios

    @property
    def ratio(self):
        """To the fastest rival, or else to the first yardstick."""
        return next(iter(self.ratios.values()), None)


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def means(rows):
    """For each peer, the geometric mean of the ratios, and the rows that it took. As in a row, the
    first is the one that counts."""
    ratios = defaultdict(list)
    for row in rows:
        for peer, ratio in row.ratios.items():
            ratios[peer].append(ratio)
    if FASTEST in ratios:  # where one rival alone took a row, it is the fastest
        ratios[FASTEST] = [row.ratio for row in rows]
    peers = sorted(ratios, key=lambda peer: (peer != FASTEST, peer.startswith("our")))
    return {peer: (geometric_mean(ratios[peer]), len(ratios[peer])) for peer in peers}


def worst_first(rows):
    """Those that count towards the group's first mean."""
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
