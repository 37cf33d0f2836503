"""The throughput table as a bar chart."""

from xml.sax.saxutils import escape

_LABELS, _BARS, _ROW = 210, 400, 24


def svg(rates):
    """`rates` is messages per second, by broker and then by contender."""
    most = max(rate for by_name in rates.values() for rate in by_name.values())
    parts, y = [], 4
    for broker, by_name in rates.items():
        y += _ROW
        parts.append(
            _text(
                12, y, f"{broker}: messages per second, two statements each", 'font-weight="bold"'
            )
        )
        for name, rate in by_name.items():
            y += _ROW
            width = round(_BARS * rate / most)
            colour = "#1f6feb" if name.startswith("semel") else "#9aa4af"
            parts += [
                _text(_LABELS - 8, y, name.replace("`", ""), 'text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y - 14}" width="{width}" height="18" fill="{colour}"/>',
                _text(_LABELS + width + 6, y, f"{rate:,.0f}"),
            ]
        y += _ROW // 2
    size = f'width="{_LABELS + _BARS + 70}" height="{y + 6}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _text(x, y, text, attributes=""):
    return f'<text x="{x}" y="{y}" fill="#1f2328" {attributes}>{escape(text)}</text>'
