"""The bar chart of the performance page, as plain SVG."""

from html import escape

from .rows import figure

_OURS = "laichat-client"
# It has no background, so each colour must stand out against both white and black.
_TEXT = "#767c85"
_OUR_BAR = "#2f81f7"
_OTHER_BAR = "#9aa1aa"
_WIDTH = 760
_BARS_FROM = 270
_LONGEST_BAR = 410
_TOP = 44
_ROW_HEIGHT = 30
_TITLE = "Messages a second through a backlog (more is better)"


def draw(rates):
    """Return a bar for each name, the longest first."""
    height = _TOP + _ROW_HEIGHT * len(rates)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        f' role="img" font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="14" fill="{_TEXT}">',
        f"<title>{_TITLE}</title>",
        f'<text x="{_WIDTH // 2}" y="22" text-anchor="middle" font-weight="bold">{_TITLE}</text>',
    ]
    for number, name in enumerate(sorted(rates, key=rates.get, reverse=True)):
        top = _TOP + _ROW_HEIGHT * number
        length = round(_LONGEST_BAR * rates[name] / max(rates.values()))
        is_ours = name.startswith(_OURS)
        text = f'y="{top + 15}" font-weight="{"bold" if is_ours else "normal"}"'
        colour = _OUR_BAR if is_ours else _OTHER_BAR
        lines += [
            f'<text x="{_BARS_FROM - 10}" {text} text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_BARS_FROM}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{_BARS_FROM + length + 8}" {text}>{figure(rates[name])}</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])
