"""Each kind of source beside a folder of the same photos, and the command's memory as it grows."""

import base64
import io
import itertools
import json
import shutil
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from images import SCALE
from PIL import Image
from rig import row, timed
from updates import command

SHARD = 1000


def photos(rig, count):
    files = [path.read_bytes() for path in sorted((rig.folder / "photos").iterdir())]
    return list(itertools.islice(itertools.cycle(files), count))


def write_tar(path, files, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for number, data in enumerate(files):
            for name, content in ((f"{number:06}.jpg", data), (f"{number:06}.txt", b"a caption")):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number, data in enumerate(files):
            archive.writestr(f"{number:06}.jpg", data)


def write_parquet(path, files):
    """As Hugging Face does it."""
    images = [{"bytes": data, "path": f"{number}.jpg"} for number, data in enumerate(files)]
    pq.write_table(pa.table({"image": images, "label": range(len(files))}), path, row_group_size=100)


def write_data_uris(path, files):
    uris = (f"data:image/jpeg;base64,{base64.b64encode(data).decode()}" for data in files)
    path.write_text("".join(json.dumps({"image": each}) + "\n" for each in uris))


WRITERS = {
    "Tar shards": (".tar", write_tar),
    "Parquet with image bytes": (".parquet", write_parquet),
    "Zip files": (".zip", write_zip),
    "Gzipped tars": (".tar.gz", lambda path, files: write_tar(path, files, "w:gz", compresslevel=1)),
    "JSON Lines with `data:` URIs": (".jsonl", write_data_uris),
}


def shards(rig, kind, count):
    (suffix, write), folder = WRITERS[kind], rig.folder / f"{kind}-{count}".replace(",", "")
    if not folder.exists():
        folder.mkdir()
        write(first := folder / f"part-00000{suffix}", photos(rig, min(count, SHARD)))
        for number in range(1, count // SHARD):
            (folder / f"part-{number:05}{suffix}").hardlink_to(first)
    return folder


def sources(rig):
    count = 6000 * SCALE

    def rate(source):
        return lambda: rig.embed(source, "light", rig.out(local=True))

    rates = rig.medians(folder=rate(rig.files(count)), **{kind: rate(shards(rig, kind, count)) for kind in WRITERS})
    for kind, target in itertools.zip_longest(WRITERS, ["≥ 0.9"] * 2):
        yield row(kind, rates[kind], "images/s", "a folder", rates["folder"], target)


def sources_memory(rig):
    for kind in list(WRITERS)[:2]:
        small, large = (
            command(rig, shards(rig, kind, count), "-m", "light", "-o", rig.out(local=True))[1]
            for count in (3000, 30_000)
        )
        yield row(f"The command's memory for 30,000 images: {kind}", large, "MB", "3,000 images", small, "about 1")


def manifests(rig):
    """From the call to a handle on the queued run, with no worker to take its parts."""

    def workbook(path, frame):
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for cells in (list(frame), *frame.itertuples(index=False)):
            sheet.append(cells)
        book.save(path)

    savers = {
        "CSV": (".csv", lambda path, frame: frame.to_csv(path, index=False)),
        "JSON array": (".json", lambda path, frame: frame.to_json(path, orient="records")),
        "xlsx": (".xlsx", workbook),
        "Parquet": (".parquet", lambda path, frame: frame.to_parquet(path)),
    }
    rig.model("light"), rig.dismiss()
    for count in (10, 100_000):
        frame, cells = pd.DataFrame({"sku": range(count), "title": "A product", "url": rig.urls(count)}), {}
        given = {"DataFrame": frame, "dicts": frame.to_dict("records")}
        for name, (suffix, save) in savers.items():
            given[name] = rig.folder / f"rows-{count}{suffix}"
            save(given[name], frame)
        for name, source in given.items():
            runs, out = [], rig.out(local=True)
            cells[name] = 1000 * timed(lambda: runs.append(rig.q.bulk(source, out, "light")))  # noqa: B023
            runs[0].cancel(), shutil.rmtree(out)
        yield {"work": f"Queuing {count:,} URLs", "cells": cells}
    rig.hire()


def encode(rig):
    rig.model("light")
    files = photos(rig, 900)
    given = {"files' bytes": files, "Pillow images": [Image.open(io.BytesIO(each)).convert("RGB") for each in files]}
    given["arrays"] = list(map(np.asarray, given["Pillow images"]))
    seconds = rig.medians(
        **{name: lambda items=items: timed(lambda: rig.q.encode(items, "light")) for name, items in given.items()}
    )
    for name, each in seconds.items():
        yield row(f"`encode` of {name}", len(files) / each, "images/s")
