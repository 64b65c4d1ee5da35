"""Object detection, from an image's URL to a picture with labelled boxes. Adding the model needs the export extra.

inferq models add detr hf:facebook/detr-resnet-50
python detect.py URL boxes.png
"""

import argparse
import json
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageOps

from inferq import Client


def detect(q, url, threshold=0.9):
    """Each object's label, probability and corners, as fractions of the picture's width and height."""
    jobs = [q.embed(url, model="detr", output=name) for name in ("logits", "pred_boxes")]
    labels = json.loads(Path(hf_hub_download("facebook/detr-resnet-50", "config.json")).read_text())["id2label"]
    logits, boxes = (job.result() for job in jobs)
    # The last class stands for "no object".
    chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:, :-1]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]).clip(0, 1)
    return [
        (labels[str(each.argmax())], each.max(), box)
        for each, box in zip(chances, corners, strict=True)
        if each.max() > threshold
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("out")
    args = parser.parse_args()
    with urlopen(args.url) as response:
        picture = ImageOps.exif_transpose(Image.open(response)).convert("RGB")
    with Client() as q:
        found = detect(q, args.url)
    draw = ImageDraw.Draw(picture)
    for label, chance, corners in found:
        box, caption = (corners * (picture.size * 2)).round().astype(int).tolist(), f"{label} {chance:.2f}"
        draw.rectangle(box, outline="red", width=3)
        draw.text((box[0] + 5, box[1] + 4), caption, "white", font_size=16, stroke_width=2, stroke_fill="black")
        print(caption, box)
    picture.save(args.out)


if __name__ == "__main__":
    main()
