"""Draws docs/images/speed.svg from the table of speeds in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLUMN = "Against the best WebGPU peer"
TITLE = "Speed against the fastest of Burn, TensorFlow.js and meganeura, on lavapipe"
WIDTH, LEFT, TOP, LONGEST_BAR, ROW_HEIGHT = 700, 170, 38, 438, 22


def ratios(page: str) -> dict[str, float]:
    """Each case's figure in the column, where it has one."""
    lines = page[page.rindex("\n", 0, page.index(COLUMN)) + 1 :].split("\n\n")[0].splitlines()
    header, _, *rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]
    column = header.index(COLUMN)
    return {row[0]: float(row[column]) for row in rows if row[column]}


def chart(bars: dict[str, float]) -> str:
    scale, bottom = LONGEST_BAR / max(bars.values()), TOP + ROW_HEIGHT * len(bars)
    size = f'width="{WIDTH}" height="{bottom + 32}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        f'<text x="10" y="22" font-size="14" font-weight="bold">{TITLE}</text>',
    ]
    for row, (case, ratio) in enumerate(bars.items()):
        top, length = TOP + ROW_HEIGHT * row, round(ratio * scale)
        parts.append(
            f'<text x="{LEFT - 8}" y="{top + 12}" text-anchor="end">{case}</text>'
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="16" fill="#2b6cb0"/>'
            f'<text x="{LEFT + length + 5}" y="{top + 12}">{ratio:.1f}×</text>'
        )
    even = LEFT + round(scale)
    parts.append(
        f'<line x1="{even}" x2="{even}" y1="{TOP - 4}" y2="{bottom + 4}" stroke="black" stroke-dasharray="3 3"/>'
        f'<text x="{even}" y="{bottom + 18}" text-anchor="middle">as fast</text>'
    )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    (DOCS / "images" / "speed.svg").write_text(chart(ratios(page)), encoding="utf-8")
