"""Segment Anything, from an image's URL and a click to a picture of the mask.

inferq models add sam hf:facebook/sam-vit-base
python segment.py URL X Y mask.png
"""

import argparse
from urllib.request import urlopen

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from inferq import Client


def segment(q, url, x, y, width, height):
    """The best of the model's masks. Further clicks reuse the stored embedding, so only the decoder runs."""
    scale = 1024 / max(width, height)
    inputs = {
        "image_embeddings": q.embed(url, model="sam").result(),
        "point_coords": [[[x * scale, y * scale], [0, 0]]],
        "point_labels": [[1, -1]],
        "mask_input": np.zeros((1, 1, 256, 256), np.float32),
        "has_mask_input": [0],
        "orig_im_size": [height, width],
    }
    result = q.infer("sam-decoder", inputs, outputs=["masks", "iou_predictions"]).result()
    return result["masks"][0, result["iou_predictions"].argmax()] > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in (("url", str), ("x", int), ("y", int), ("out", str)):
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    with urlopen(args.url) as response:
        picture = ImageOps.exif_transpose(Image.open(response)).convert("RGB")
    with Client() as q:
        mask = segment(q, args.url, args.x, args.y, *picture.size)
    picture.paste("deepskyblue", mask=Image.fromarray(mask * np.uint8(140)))
    ImageDraw.Draw(picture).circle((args.x, args.y), 5, "red", "white")
    picture.save(args.out)
    print(f"The mask covers {mask.mean():.1%} of the picture.")


if __name__ == "__main__":
    main()
