"""Draws the main rates as multiples of their peers', from run.py's --json file, as SVG on standard output."""

import json
import sys
from html import escape
from pathlib import Path

LEFT, SCALE, STEP, LONGEST = 470, 80, 26, 3.5

rows = [
    row for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()) if row.get("unit", "").endswith("/s")
]
peers = ("Daft", "fastembed", "Celery", "Infinity", "LitServe", "mosec")
rows = [row for row in rows if row["target"] and any(name in (row["peer"] or "") for name in peers)]
height = STEP * (len(rows) + 2)
print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {height}" font-family="sans-serif" font-size="12">')
print(f'<rect width="820" height="{height}" fill="white"/>')
print(f'<text x="{LEFT}" y="18">Times the peer\'s rate. The line is the peer.</text>')
for index, row in enumerate(rows, 1):
    ratio, y = row["ours"] / row["theirs"], STEP * index + 6
    width = SCALE * min(ratio, LONGEST)
    label = escape(f"{row['work'].replace('`', '')} / {row['peer']}")
    print(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{label}</text>')
    print(f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="18" fill="#2a7ab0"/>')
    print(f'<text x="{LEFT + SCALE * LONGEST + 10}" y="{y + 13}">{ratio:.2f}×</text>')
print(f'<rect x="{LEFT + SCALE}" y="{STEP}" width="1" height="{STEP * len(rows) + 4}"/>')
print("</svg>")
