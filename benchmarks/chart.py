"""Seconds per step as an SVG bar chart, with a scale for each workload."""

import os

from tables import Runs, mean, speed

NAMES = {"trl": "TRL", "loop": "plain loop", "grpo": "grpo"}
CAPTIONS = {"short": "Short prompts", "long": "Long prompts", "learn": "Learning sums"}
CAPTIONS |= {
    "ragged": "Long answers",
    "tools": "Tools (Granite)",
    "vision": "Images (VLM)",
}
WIDTH, LEFT, LONGEST_BAR, ROW, GAP = 720, 210, 400, 24, 18
STYLE = (
    "text{font:14px system-ui,sans-serif;fill:#1f2328}.strong{font-weight:600}"
    ".note{font-size:12px;fill:#59636e}rect{fill:#9aa4b0}.grpo{fill:#0969da}.paper{fill:#fff}"
)


def chart(runs: Runs) -> str:
    first = next(iter(next(iter(runs.values())).values()))[0]
    place = f"{os.cpu_count()} CPU cores" if first["device"] == "cpu" else first["device"]
    note = f"{first['model'].split('/')[-1]}, {place}, {first['precision']}"
    shapes = [
        text(16, 28, "Seconds per GRPO step", "strong"),
        text(16, 46, f"{note}. Each workload has its own scale.", "note"),
    ]
    y = 64
    for workload, trainers in runs.items():
        bars = {name: mean(seeds, "seconds") for name, seeds in trainers.items() if name in NAMES}
        shapes.append(text(16, y + 15, CAPTIONS[workload], "strong"))
        for name, seconds in bars.items():
            length = round(LONGEST_BAR * seconds / max(bars.values()))
            gain = f", {speed(trainers, name):.1f}x as fast" if name == "grpo" else ""
            shapes += [
                text(LEFT - 72, y + 15, NAMES[name]),
                f'<rect class="{name}" x="{LEFT}" y="{y}" width="{length}" height="{ROW - 4}"/>',
                text(LEFT + length + 8, y + 15, f"{seconds:.1f} s{gain}", gain and "strong"),
            ]
            y += ROW
        y += GAP
    return page("Seconds per GRPO step", y, shapes)


def page(title: str, height: int, shapes: list[str], style: str = "") -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{title}</title><style>{STYLE}{style}</style>",
        f'<rect class="paper" width="{WIDTH}" height="{height}" rx="6"/>',  # for a dark page
        *shapes,
        "</svg>\n",
    ]
    return "\n".join(lines)


def text(x: int, y: int, words: str, kind: str = "") -> str:
    return f'<text class="{kind}" x="{x}" y="{y}">{words}</text>'
