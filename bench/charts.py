"""This module draws the charts in docs/charts."""

from statistics import geometric_mean

import numpy as np

from bench import pages

FOLDER = pages.ROOT / "docs" / "charts"
AHEAD, BEHIND = "#2a6fb0", "#d1342f"
TICKS = [0.25, 0.5, 1, 2, 4, 8, 16]


def draw(boards):
    FOLDER.mkdir(exist_ok=True)
    strips = {
        f"{work} ({label})": [row.ratio for row in rows]
        for work, label, rows in pages.against_rivals(boards)
    }
    save(rows_chart(strips), "rows")
    panels = {
        f"{label}\n{group}": {row.name: row.ratio for row in rows if row.peers}
        for (label, group), rows in pages.groups(boards, "networks").items()
        if any(not peer.startswith("our") for row in rows for peer in row.peers)
    }
    save(networks_chart(panels), "networks")


def rows_chart(strips):
    """Draw a dot for each row, and a bar at each group's geometric mean."""
    figure, (axes,) = canvas(1, len(strips))
    for y, ratios in enumerate(strips.values()):
        spread = np.random.default_rng(0).uniform(-0.25, 0.25, len(ratios))
        shown = np.clip(ratios, TICKS[0], TICKS[-1])
        axes.scatter(shown, y + spread, 10, colours(ratios), alpha=0.6, linewidths=0)
        axes.vlines(geometric_mean(ratios), y - 0.4, y + 0.4, "black")
    axes.set_xscale("log", base=2)
    axes.set_xticks(TICKS, [f"{tick}×" for tick in TICKS])
    axes.set_yticks(range(len(strips)), strips)
    axes.set_xlabel(
        "speed over the fastest peer, in the headline groups:\n"
        "a dot for each row (at the edge if beyond it), a bar at the mean"
    )
    return figure


def networks_chart(panels):
    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    figure, each = canvas(max(len(panels), 1), len(names))
    for axes, (title, ratios) in zip(each, panels.items(), strict=False):
        values = list(ratios.values())
        bars = axes.barh(list(map(names.index, ratios)), values, color=colours(values))
        axes.bar_label(bars, fmt="%.2f×", padding=2)
        axes.set_yticks(range(len(names)), names)
        axes.set(
            title=title, xlim=(0, 1.35 * max(values)), xticks=[1], xticklabels=["fastest peer"]
        )
    return figure


def canvas(columns, lines):
    from matplotlib.figure import Figure

    figure = Figure((10, 1.2 + 0.26 * lines), layout="constrained")
    each = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    each[0].invert_yaxis()
    for axes in each:
        axes.axvline(1, color="gray", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, each


def colours(ratios):
    return [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]


def save(figure, name):
    import matplotlib

    # A fixed salt and no date make the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": name, "svg.fonttype": "none"}):
        figure.savefig(FOLDER / f"{name}.svg", metadata={"Date": None})
