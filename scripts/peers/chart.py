"""Draws a comparison as SVG: a panel of bars for each figure, each on its own scale from zero."""

from html import escape

from figures import Row, is_ours

COLUMNS = 2
MARGIN = 16
PANEL_WIDTH = 430
NAME_WIDTH = 160
LONGEST_BAR = 190
LINE = 22
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 13px; font-weight: 600 }
.page { fill: #ffffff } .ours { fill: #0b7a75 } .peer { fill: #a9b1bb }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .ours { fill: #3cc4b7 } .peer { fill: #636c76 }
}
"""


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(content)}</text>'


def panel(row: Row, servers: list[str], x: int, top: int) -> list[str]:
    servers = [server for server in servers if server in row.times]
    longest = max(map(row.median, servers), default=1)
    shapes = [text(x, top + 13, f"{row.workload}: {row.measure}", ' class="title"')]
    for index, server in enumerate(servers, 1):
        y, width = top + index * LINE, LONGEST_BAR * row.median(server) / longest
        kind = "ours" if is_ours(server) else "peer"
        shapes += [
            text(x + NAME_WIDTH - 8, y + 12, server, ' text-anchor="end"'),
            f'<rect class="{kind}" x="{x + NAME_WIDTH}" y="{y}" width="{width:.1f}" height="16"/>',
            text(x + NAME_WIDTH + width + 6, y + 12, row.label(server)),
        ]
    return shapes


def draw(rows: list[Row], servers: list[str], caption: str) -> str:
    panel_height = (len(servers) + 1) * LINE + MARGIN
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = 3 * MARGIN + -(-len(rows) // COLUMNS) * panel_height
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" role="img">',
        f"<title>{escape(caption)}</title>",
        f"<style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%" rx="6"/>',
    ]
    for index, row in enumerate(rows):
        down, across = divmod(index, COLUMNS)
        shapes += panel(row, servers, MARGIN + across * PANEL_WIDTH, MARGIN + down * panel_height)
    return "\n".join([*shapes, text(MARGIN, height - MARGIN, caption), "</svg>\n"])
