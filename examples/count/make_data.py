"""Draw pictures of red and blue circles, and ask how many there are of one colour."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "data"
COLOURS = "red", "blue"
CELLS, CELL, RADIUS = 4, 128, 40


def example(rng: random.Random) -> tuple[Image.Image, dict[str, int]]:
    counts = {colour: rng.randint(1, 5) for colour in COLOURS}
    picture = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    shown = [colour for colour, count in counts.items() for _ in range(count)]
    for colour, cell in zip(shown, rng.sample(range(CELLS**2), len(shown)), strict=True):
        centre = [CELL * place + CELL // 2 + rng.randint(-16, 16) for place in divmod(cell, CELLS)]
        ImageDraw.Draw(picture).circle(centre, RADIUS, colour)
    return picture, counts


def main() -> None:
    rng = random.Random(0)
    FOLDER.mkdir(exist_ok=True)
    # Training asks about both colours, so the count of all the circles never pays.
    for split, pictures, questions in (("held_out", 100, 1), ("train", 200, 2)):
        with (FOLDER / f"{split}.jsonl").open("w") as file:
            for number in range(pictures):
                picture, counts = example(rng)
                picture.save(FOLDER / (name := f"{split}-{number}.png"))
                for colour in rng.sample(COLOURS, questions):
                    row = {"prompt": f"How many {colour} circles are there?", "image": name}
                    print(json.dumps(row | {"answer": counts[colour]}), file=file)


if __name__ == "__main__":
    main()
