"""The bar chart of the performance page, as plain SVG."""

from html import escape

from .rows import figure

_OURS = "laichat-client"
_TEXT = "#1b1f24"
_OUR_BAR = "#2458b3"
_OTHER_BAR = "#9aa1aa"
# Each name stands above its bar, so that the chart is narrow enough to read on a phone.
_WIDTH = 440
_MARGIN = 12
_LONGEST_BAR = 350
_TOP = 40
_ROW_HEIGHT = 42
_TITLE = "Messages a second through a backlog"


def draw(rates):
    """Return a bar for each name, the longest first."""
    height = _TOP + _ROW_HEIGHT * len(rates)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        f' role="img" font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="14" fill="{_TEXT}"'
        ' style="background: white">',
        f"<title>{_TITLE}</title>",
        f'<text x="{_WIDTH // 2}" y="22" text-anchor="middle" font-weight="bold">{_TITLE}</text>',
    ]
    for number, name in enumerate(sorted(rates, key=rates.get, reverse=True)):
        top = _TOP + _ROW_HEIGHT * number
        length = round(_LONGEST_BAR * rates[name] / max(rates.values()))
        is_ours = name.startswith(_OURS)
        weight = f'font-weight="{"bold" if is_ours else "normal"}"'
        colour = _OUR_BAR if is_ours else _OTHER_BAR
        lines += [
            f'<text x="{_MARGIN}" y="{top + 12}" {weight}>{escape(name)}</text>',
            f'<rect x="{_MARGIN}" y="{top + 18}" width="{length}" height="14" fill="{colour}"/>',
            f'<text x="{_MARGIN + length + 8}" y="{top + 30}" {weight}>{figure(rates[name])}</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])
