"""This module generates the tables between the two markers in docs/performance.md and README.md."""

from pathlib import Path
from statistics import geometric_mean

from bench import report
from bench.suites import SUITES

ROOT = Path(__file__).parents[1]
START, END = "<!-- drawn by `python -m bench` -->\n", "<!-- end of the drawn part -->\n"
# Each entry is a row of the README: (suite, group, sort of device, title). Of the devices of that
# sort, the row shows the one that ran the suite last.
README_ROWS = [
    ("today", "float32, batch 1", "cores", "Eight timm and YOLO networks, float32"),
    ("today", "float16, batch 1", "CUDA", "The same, float16, batch 1"),
    ("today", "float16, batch 32", "CUDA", "The same, float16, batch 32"),
    ("quantised", "QDQ, batch 1", "cores", "Three quantised networks"),
    ("gradients", "ResNet-50's layers, float32", "cores", "Training ResNet-50's layers, float32"),
    ("gradients", "training steps, in a CUDA graph", "CUDA", "Training steps in a graph, bfloat16"),
    ("ranks", "dense, bfloat16, channels last", "CUDA", "Dense 1-D and 3-D, 16-bit, channels last"),
    ("image_filters", "OpenCV's, on 1080p", "cores", "OpenCV's filters"),
    ("colour", "YUV to RGB, batch 1", "cores", "YUV to RGB"),
    ("warps", "warp, batch 1", "cores", "Warps"),
]
# Each entry selects groups for the chart of rows: (suite, prefix of the group's name, title). A
# prefix that ends with "$" must match the whole name.
HEADLINES = [
    ("today", "float", "Today's networks"),
    ("today", "bfloat16", "Today's networks"),
    ("networks", "float", "Classic networks"),
    ("quantised", "", "Quantised networks"),
    ("trained", "Caffe", "Trained models"),
    ("convolution", "float32, batch 1$", "Convolution"),
    ("convolution", "float16, batch 8$", "Convolution"),
    ("convolution", "float16, batch 64$", "Convolution"),
    ("gradients", "ResNet", "Training"),
    ("image_filters", "", "Filters"),
    ("filters", "", "Large filters"),
    ("colour", "YUV", "Colour"),
    ("colour", "HSV", "Colour"),
    ("warps", "", "Images"),
    ("resampling", "", "Images"),
]


def drawn(boards):
    """Return the regenerated text of each page, by its path."""
    parts = {"docs/performance.md": performance(boards), "README.md": headlines(boards)}
    texts = {}
    for name, lines in parts.items():
        before, _, rest = (ROOT / name).read_text("utf-8").partition(START)
        texts[ROOT / name] = before + START + "\n".join(["", *lines, rest[rest.index(END) :]])
    return texts


def groups(boards, suite):
    """Return a suite's rows, keyed by (device label, group)."""
    return {
        (board.label, group): rows
        for board in boards
        for group, rows in report.grouped(board.rows(suite), lambda row: row.group).items()
    }


def against_rivals(boards):
    """Yield (title, device label, rows that a rival ran) for each headline group with a rival."""
    for suite, start, work in HEADLINES:
        for (label, group), rows in groups(boards, suite).items():
            first = next(iter(report.means(rows)), "our")
            if f"{group}$".startswith(start) and not first.startswith("our"):
                taken = report.worst_first(rows)
                part = f", {len(taken)} of {len(rows)} rows" * (len(taken) < len(rows))
                yield f"{work}: {group}{part}", label, taken


def headlines(boards):
    cells = []
    for suite, group, sort, title in README_ROWS:
        found = groups(boards, suite)
        if able := [b for b in boards if b.label.endswith(sort) and (b.label, group) in found]:
            label = max(reversed(able), key=lambda board: board.suites[suite]["date"]).label
            rows = report.worst_first(found[label, group])
            (peer, (mean, _)), *others = report.means(rows).items()
            if peer == report.FASTEST:
                names = [name for name, _ in others if not name.startswith("our")]
                peer += f" of {', '.join(names)}"
            last = f"{ratio(rows[0].ratio)} {rows[0].name}"
            cells.append([title, label, f"{mean:.2f}× {peer}", last])
    yield from table(["Work", "Device", "Mean speed", "Worst row"], cells)
    sizes = [f"{cell(row)} {row.name.lower()}" for board in boards for row in board.rows("sizes")]
    yield from [f"An install with its dependencies takes {', '.join(sizes[:5])}.", ""] * bool(sizes)


def performance(boards):
    yield from [
        "![The ratio of each row of the headline groups to its fastest peer](charts/rows.svg)",
        "",
    ]
    machines = []
    for board in boards:
        used = {f"{n} {v}" for run in board.suites.values() for n, v in run["software"].items()}
        software = ", ".join(sorted(used, key=str.lower))
        runs = board.suites.values()
        dates, commits = (
            ", ".join(sorted({each for run in runs for each in str(run[key]).split(", ")}))
            for key in ("date", "commit")
        )
        machines.append([board.label, board.hardware, software, dates, commits])
    yield from table(["Device", "Hardware", "Software", "Measured", "Commits"], machines)
    for name, suite in SUITES.items():
        if found := groups(boards, name):
            yield from [f"## {suite.title}", "", f"`python -m bench {name}`. {suite.about}", ""]
            if name == "networks":
                yield from ["![Each network's ratio to its fastest peer](charts/networks.svg)", ""]
            yield from summaries(found, suite.roof) if suite.means else ()
            yield from listing(found, pivot=suite.means) if suite.listed else ()


def summaries(found, roof):
    head = [
        "Device",
        "Work",
        "Rows",
        "Rate",
        f"Of {roof}: mean, best",
        "Mean speed",
        "Worst rows",
    ]
    cells = [head]
    for (label, group), rows in found.items():
        rate = f"{rounded(geometric_mean(row.rate for row in rows))} {rows[0].unit}"
        best = max(row.roof or 0 for row in rows)  # A copy's rate is per row: it varies with size.
        shares = [row.rate / (best if roof == "peak" else row.roof) for row in rows if row.roof]
        share = f"{geometric_mean(shares):.0%}, {max(shares):.0%}" if shares else ""
        means = "<br>".join(
            f"{ratio(mean)} {peer}" + f", on {count}" * (count < len(rows))
            for peer, (mean, count) in report.means(rows).items()
        )
        cells.append([label, group, len(rows), rate, share, means, worst(rows)])
    head, *cells = [line if roof else line[:4] + line[5:] for line in cells]
    return table(head, cells)


def worst(rows):
    """List up to three rows that lose to a peer, or else the row that is nearest to losing."""
    ranked = report.worst_first(rows)
    losing = [row for row in ranked if round(row.ratio, 2) < 1]
    lines = [f"{ratio(row.ratio)} {row.name}" for row in losing[:3] or ranked[:1]]
    return "<br>".join(lines + [f"and {len(losing) - 3} more behind"] * (len(losing) > 3))


def listing(found, pivot):
    """Tabulate every row. With `pivot`, the groups share their row names and each gets a column."""
    columns = {}
    for (label, group), rows in found.items():
        column = columns.setdefault(f"{label}, {group}" if pivot else label, {})
        for row in rows:
            column[row.name if pivot else f"{group}: {row.name}"] = cell(row, named=not pivot)
    names = dict.fromkeys(name for column in columns.values() for name in column)
    cells = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return table(["", *columns], cells)


def cell(row, named=False):
    if row.seconds is None:
        return f"{rounded(row.amount)} {row.unit}"
    unit, scale = next(u for u in [("s", 1), ("ms", 1e3), ("µs", 1e6)] if row.seconds * u[1] >= 1)
    against = f", {ratio(row.ratio)}" + f" {next(iter(row.ratios))}" * named if row.peers else ""
    return f"{rounded(row.seconds * scale)} {unit}{against}"


def ratio(value):
    """Format a speed ratio, in bold if it is a loss."""
    text = f"{value:.2f}×" if value < 10 else f"{rounded(value)}×"
    return f"**{text}**" if round(value, 2) < 1 else text


def rounded(value):
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{round(value, -3):,.0f}"


def table(head, cells):
    lines = [head, ["---"] * len(head), *cells]
    return [*(f"| {' | '.join(map(str, line))} |" for line in lines), ""]
