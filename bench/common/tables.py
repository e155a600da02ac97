"""Markdown tables and number formats. A trailing * marks a value that misses its target."""

import math


def print_table(title, rows):
    """Print each of `rows` as soon as it is computed.

    A row is a dict from column name to cell. The keys of the first row are the header.
    """
    print(f"\n## {title}\n")
    columns = None
    for row in rows:
        if columns is None:
            columns = list(row)
            _print_cells(columns)
            print("|" + "---|" * len(columns))
        _print_cells(row.get(column, "") for column in columns)


def _print_cells(cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_time(seconds):
    """Format `seconds` with three significant digits, in ns, µs, ms or s."""
    for unit, scale in (("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_ratio(ratio, minimum=0.0):
    """Format `ratio` with three significant digits, and a * if it is below `minimum`."""
    text = f"{ratio:.3g}" if ratio < 100 else f"{ratio:.0f}"
    return f"{text}*" if ratio < minimum else text


def format_decimal(value, maximum=math.inf, digits=3):
    """Format `value` with `digits` decimals, and a * if it is above `maximum`."""
    text = f"{value:.{digits}f}"
    return f"{text}*" if value > maximum else text


def format_megabytes(byte_count):
    return f"{byte_count / 1e6:.1f} MB"
