"""Draws the ratios in the tables of docs/benchmarks.md as one SVG, on standard output."""

import math
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"
LABELS, BARS, ROW = 430, 330, 18
TICKS = [0.5, 1, 2, 4, 8, 16]


def ratios() -> Iterator[tuple[str, str, float]]:
    """The section, the work and the ratio of each row that compares one speed with a peer's."""
    section, column = "", None
    for line in PAGE.read_text().replace("`", "").splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if line.startswith("## "):
            section = line[3:]
        elif not line.startswith("|"):
            column = None
        elif "ratio" in cells and section != "Attention":  # its many rows would crowd out the rest
            column = cells.index("ratio")
        elif column and re.fullmatch(r"[\d.]+x", cells[column]) and "memory" not in cells[0]:
            yield section, cells[0], float(cells[column][:-1])


def place(ratio: float) -> int:
    return round(LABELS + BARS * math.log(ratio / TICKS[0], TICKS[-1] / TICKS[0]))


def main() -> None:
    shapes, y, last = [], ROW, ""
    for section, work, ratio in ratios():
        if section != last:
            y, last = y + 2 * ROW, section
            shapes.append(f'<text x="8" y="{y}" font-weight="bold">{escape(section)}</text>')
        y += ROW
        left, right = sorted([place(1), place(ratio)])
        color = "#2a6fb0" if ratio >= 1 else "#c0572a"
        shapes.append(f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(work)}</text>')
        shapes.append(f'<rect x="{left}" y="{y - 11}" width="{right - left}" height="13" fill="{color}"/>')
        shapes.append(f'<text x="{right + 4}" y="{y}">{ratio:g}x</text>')
    size = f'width="{LABELS + BARS + 30}" height="{y + ROW}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="white"/><text x="8" y="{ROW}">isobit\'s speed over its peer\'s</text>')
    for tick in TICKS:
        print(f'<path d="M{place(tick)} {ROW + 6}V{y + 6}" stroke="{"#555" if tick == 1 else "#ddd"}"/>')
        print(f'<text x="{place(tick)}" y="{ROW}" text-anchor="middle">{tick:g}x</text>')
    print(*shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
