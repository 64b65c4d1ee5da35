"""Draws a few pictures, embeds them with the `inferq` command, and shows which ones the model finds alike."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import inferq


def house(pen: ImageDraw.ImageDraw, x: int, colour: str) -> None:
    pen.rectangle((x - 55, 110, x + 55, 200), colour, "black")
    pen.polygon([(x - 70, 110), (x, 50), (x + 70, 110)], "brown", "black")
    pen.rectangle((x - 12, 150, x + 12, 200), "saddlebrown")
    for left in (x - 44, x + 22):
        pen.rectangle((left, 125, left + 22, 147), "lightyellow", "black")


def tree(pen: ImageDraw.ImageDraw, x: int, colour: str) -> None:
    pen.rectangle((x - 8, 170, x + 8, 205), "saddlebrown")
    for top, half in ((100, 60), (70, 46), (40, 32)):
        pen.polygon([(x - half, top + 72), (x, top), (x + half, top + 72)], colour, "black")


def face(pen: ImageDraw.ImageDraw, x: int, colour: str) -> None:
    pen.circle((x, 125), 72, colour, "black", 3)
    for eye in (x - 26, x + 26):
        pen.circle((eye, 103), 8, "black")
    pen.arc((x - 42, 100, x + 42, 172), 20, 160, "black", 5)


def draw(folder: Path) -> None:
    folder.mkdir(parents=True)
    place = random.Random(0)
    for subject, colours in {house: ("red", "white"), tree: ("green", "olive"), face: ("yellow", "orange")}.items():
        for colour in colours:
            picture = Image.new("RGB", (256, 256), "lightblue")
            pen = ImageDraw.Draw(picture)
            pen.rectangle((0, 195, 256, 256), "yellowgreen")
            subject(pen, place.randint(105, 150), colour)
            picture.save(folder / f"{colour}-{subject.__name__}.png")


def main(root: Path) -> None:
    pictures, out = root / "pictures", root / "out"
    for old in (pictures, out):
        shutil.rmtree(old, ignore_errors=True)
    draw(pictures)
    print(f"$ inferq embed {pictures} -o {out}", flush=True)
    if status := subprocess.run([Path(sys.executable).with_name("inferq"), "embed", pictures, "-o", out]).returncode:
        sys.exit(status)

    vectors, table = inferq.load_run(out)
    names = [Path(source).name for source in table["source"].to_pylist()]
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = units @ units.T - 2 * np.eye(len(names))
    print()
    for name, row in zip(names, cosines, strict=True):
        print(f"{name:18} is most like {names[row.argmax()]:18} (cosine {row.max():.2f})")
    print(f"\nThe pictures lie in {pictures}/ and their embeddings in {out}/. Read them with inferq.load_run('{out}').")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
