"""Write a full run's figures into docs/performance.rst, and draw its chart.

The tables stand in the page itself, between comments, because code hosts do not render ``include``.
"""

import os
import platform
import re
from importlib.metadata import version

from . import chart
from .rows import CHART, HEADLINES, RATE, RESOURCES, STUB, figure

# The page calls a path slower if it has less than this share of the stub's speed.
_LEVEL = 0.9
_CODE = re.compile(r"import \w+|laichat [\w -]+|\b(?:Agent|ask|history)\b(?!\()|[\w.]+\(.*?\)|\w+[._=][\w.]*[a-z0]\b")


def machine():
    libraries = " and ".join(f"{name} {version(name)}" for name in ("grpcio", "protobuf"))
    python = platform.python_version()
    return f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}, Python {python}, {libraries}"


def write(results, docs):
    page = docs / "performance.rst"
    text = page.read_text(encoding="utf-8")
    blocks = {
        "machine": f"Measured with {machine()}.",
        HEADLINES: _comparisons(one for one in results if one.place == HEADLINES),
        "slower": _comparisons(filter(_is_slower_than_the_stub, results)),
        RESOURCES: _costs(one for one in results if one.place == RESOURCES),
    }
    for name, block in blocks.items():
        start = f".. make bench writes: {name}\n"
        end = f".. end of {name}\n"
        text = f"{text[: text.index(start)]}{start}\n{block}\n\n{text[text.index(end) :]}"
    rates = {}
    for one in results:
        if one.place == CHART:
            rates[one.name] = one.ours
            rates[one.baseline] = one.theirs
    (docs / "performance.svg").write_text(chart.draw(rates), encoding="utf-8")
    page.write_text(text, encoding="utf-8")


def _is_slower_than_the_stub(result):
    if not result.baseline.startswith(STUB):
        return False
    speed = result.ratio if result.unit == RATE else 1 / result.ratio
    return round(speed, 2) < _LEVEL


def _amount(value, unit):
    return f"{figure(value)}{unit}" if unit == RATE else f"{figure(value)} {unit}"


def _comparisons(results):
    rows = [
        (_marked_up(one.name), _amount(one.ours, one.unit), _marked_up(one.baseline), _ratio(one)) for one in results
    ]
    return _table(("Path", "SDK", "Compared with", "Ratio"), rows) if rows else "There were none in this run."


def _ratio(result):
    return "" if result.theirs is None else f"{result.ratio:.2f}"


def _costs(results):
    costs = {}
    for one in results:
        cost = _amount(one.ours, one.unit)
        if one.theirs is not None:
            cost += f"; {_marked_up(one.baseline)} takes {_amount(one.theirs, one.unit)}"
        costs.setdefault(_marked_up(one.name), []).append(cost)
    return _table(("Case", "Cost"), [(name, ", ".join(parts)) for name, parts in costs.items()])


def _marked_up(text):
    return _CODE.sub(r"``\g<0>``", text)


def _table(head, rows):
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = [rule, head, rule, *rows, rule]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
