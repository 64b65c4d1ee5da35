"""Data sets in the formats and layouts that people have, read with no stack."""

import base64
import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq import InferqError
from inferq.runs.input import json_rows
from inferq.runs.input.compression import zstd
from tests.runs.reading import entries, sources, table
from tests.support.pictures import picture

A, B, C = (f"https://shop.example/{name}.jpg" for name in "abc")
ROWS = [{"url": A, "name": "café"}, {"url": B, "name": "thé"}]
CLEAN = [{"source": row["url"], "name": row["name"]} for row in ROWS]
CSV = f"url,name\n{A},café\n{B},thé\n"


def saved(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def data_uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def refusal(*names, **options):
    with pytest.raises(InferqError) as raised:
        sources(*names, **options).check()
    return raised.value.message


@pytest.mark.parametrize(
    "files",
    [
        {
            "_SUCCESS": "",
            ".part-00000-1f.snappy.parquet.crc": "x",
            "_temporary/0/part-00009.parquet": pa.Table.from_pylist(ROWS),
            "part-00000-1f.snappy.parquet": pa.Table.from_pylist(ROWS[:1]),
            "part-00001-1f.snappy.parquet": pa.Table.from_pylist(ROWS)[:0],
            "part-00002-1f.snappy.parquet": pa.Table.from_pylist(ROWS[1:]),
        },
        {"part-00000-c000.csv.gz": gzip.compress(CSV.encode()), "part-00001-c000.csv": "", "README.txt": "hello"},
        {f"part-0000{at}-c000.json": json.dumps(row) + "\n" for at, row in enumerate(ROWS)},
        {
            "a.jsonl.zst": zstd.compress(json.dumps(ROWS[0]).encode()),
            "b.jsonl": json.dumps(ROWS[1]),
            "stats.json": "{}",
        },
        {"one.json": json.dumps(ROWS[:1]), "two.json": json.dumps(ROWS[1:], indent=2)},
        {
            "README.md": "# Things",
            "assets/banner.png": picture(1),
            "dataset_infos.json": "{}",
            "data/train-00000-of-00001.parquet": pa.Table.from_pylist(ROWS),
        },
    ],
    ids=["spark-parquet", "spark-csv", "spark-json", "jsonl", "arrays", "hub"],
)
def test_a_folder_of_parts_reads_like_one_table(tmp_path, files):
    saved(tmp_path, files)
    assert table(tmp_path) == CLEAN


def test_a_partition_becomes_a_column_and_a_damaged_part_a_failure(tmp_path):
    part = pa.table({"url": [A]})
    saved(tmp_path, {"day=a%3Ab/part-0.parquet": part, "day=__HIVE_DEFAULT_PARTITION__/part-0.parquet": part})
    assert table(tmp_path) == [{"source": A, "day": None}, {"source": A, "day": "a:b"}]
    cut = saved(tmp_path, {"day=0/part-0.parquet": b"PAR1 and no more"})
    assert [entry.source for entry in entries(tmp_path) if entry.problem] == [str(cut)]


def test_tables_beside_pictures_are_passed_over_and_a_delta_table_is_refused(tmp_path):
    saved(tmp_path, {"a.csv": CSV, "old/metadata/part-000000.parquet": pa.table({"source": [A]}), "z/a.png": b""})
    assert table(tmp_path) == [{"source": str(tmp_path / "z/a.png")}]
    assert "Delta table" in refusal(saved(tmp_path, {"_delta_log/0.json": "{}"}).parents[1])


def test_image_bytes_are_rows_of_their_own(tmp_path):
    (tmp_path / "b.png").write_bytes(picture(2))
    cells = [{"bytes": picture(1), "path": "a.png"}, {"bytes": None, "path": "b.png"}, None]
    path = saved(tmp_path, {"hub.parquet": pa.table({"image": cells, "image_url": [A, B, C]})})
    assert table(path)[0] == {"source": f"{path}#0", "image_url": A, "path": "a.png"}
    first, second, third = entries(path)
    assert (first.data, second.path, third.problem[0]) == (picture(1), tmp_path / "b.png", "bad_input")

    plain = pa.table({"id": [b"\1\2"] * 90, "jpg": [picture(seed) for seed in range(90)]})
    with pa.ipc.new_stream(tmp_path / "data.arrow", plain.schema) as stream:
        stream.write_table(plain)
    with pa.ipc.new_file(tmp_path / "data.feather", plain.schema) as file:
        file.write_table(plain)
    for path in (saved(tmp_path, {"plain.parquet": plain}), tmp_path / "data.arrow", tmp_path / "data.feather"):
        assert [(each.source, each.data) for each in entries(path)] == [(f"{path}#{n}", picture(n)) for n in range(90)]
    assert entries(path, max_image_bytes=100)[0].problem[0] == "too_large"


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps([A, B]),
        json.dumps([A, B]).replace("/", r"\/"),
        json.dumps([{"src": A}, {"src": B}]),
        repr([A, B]),
        f"['{A}'\n '{B}']",
        f"{{{A},{B}}}",
        f"[{A}, {B}]",
        *(between.join([A, B]) for between in (",", ", ", "|", ";", " ")),
        f"{A}, {B},",
    ],
)
def test_a_list_in_a_cell_gives_a_row_for_each(tmp_path, cell):
    pd.DataFrame({"sku": ["7", "8"], "gallery": [cell, C]}).to_csv(tmp_path / "shop.csv", index=False)
    assert table(tmp_path / "shop.csv") == [
        {"source": url, "sku": sku, "source_index": at} for url, sku, at in ((A, "7", 0), (B, "7", 1), (C, "8", 0))
    ]


def test_typed_lists_and_their_keys(tmp_path):
    rows = [{"sku": 7, "images": [A, B]}, {"sku": 8, "images": []}, {"sku": 9, "images": [C]}]
    for name, content in {"a.parquet": pa.Table.from_pylist(rows), "a.json": json.dumps(rows)}.items():
        found = sources(saved(tmp_path, {name: content}), key="sku")
        found.check()
        (chunk,) = found.chunks()
        assert [(each.key, each.location) for each in chunk.entries] == [("7", A), ("7#1", B), ("8", ""), ("9", C)]


def test_an_address_inside_a_url_does_not_split_it(tmp_path):
    urls = [f"https://cdn.example/fetch/w_9,h_9/{A}", f"https://cdn.example/?url={A}&size=1,2"]
    assert [row["source"] for row in table(saved(tmp_path, {"a.txt": "\n".join(urls)}))] == urls


def test_data_uris_stand_wherever_a_url_does(tmp_path):
    uris = [data_uri(picture(seed)) for seed in range(9)]
    pd.DataFrame({"n": range(9), "Bild": uris}).to_csv(tmp_path / "a.csv", index=False)
    files = {
        "a.txt": "\n".join(uris),
        "a.json": json.dumps(uris),
        "b.txt": "\n".join(each.rstrip("=") for each in uris),
    }
    saved(tmp_path, files)
    for name in (*files, "a.csv"):
        assert [entry.data for entry in entries(tmp_path / name)] == list(map(picture, range(9)))
    assert [entry.data for entry in entries(*uris[:2])] == [picture(0), picture(1)]
    assert "not base64" in refusal("data:image/png;base64,A")


def test_comments_in_a_plain_list(tmp_path):
    (tmp_path / "#1.png").write_bytes(b"")
    path = saved(tmp_path, {"a.txt": f'# Mine, "all; of them\n{A}\n  #{B}\n#1.png\n{C}#top\n'})
    assert [row["source"] for row in table(path)] == [A, "#1.png", f"{C}#top"]
    colours = saved(tmp_path, {"b.txt": f"colour\turl\n#ff0000\t{A}\n"})
    assert table(colours) == [{"source": A, "colour": "#ff0000"}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "mac_roman"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.json", json.dumps(ROWS, ensure_ascii=False))])
def test_another_encoding_is_named_and_not_guessed(tmp_path, encoding, name, text):
    path = saved(tmp_path, {name: text.encode(encoding)})
    assert "--encoding" in refusal(path)
    assert table(path, encoding=encoding) == CLEAN


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_compressed_manifests(tmp_path, compress):
    assert table(saved(tmp_path, {"a.csv.gz": compress(CSV.encode())})) == CLEAN


def test_a_zipped_manifest(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("__MACOSX/._a.csv", "x")
    assert table(tmp_path / "a.csv.zip") == CLEAN


values = st.none() | st.integers() | st.text('a]}[,"\\ é') | st.lists(st.text("],", max_size=3), max_size=2)


@given(st.lists(values, min_size=1, max_size=6), st.sampled_from([None, 1]), st.integers(1, 40))
def test_an_array_reads_like_its_lines_wherever_a_block_ends(tmp_path_factory, cells, indent, block):
    folder, rows = tmp_path_factory.getbasetemp(), [{"url": A, "value": each} for each in cells]
    expected = table(saved(folder, {"rows.jsonl": "\n".join(map(json.dumps, rows))}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        assert table(saved(folder, {"rows.json": json.dumps(rows, indent=indent)})) == expected


def test_a_workbook_as_people_keep_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"]), book.active.append(["None so far"])
    sheet, hidden = book.create_sheet("Products"), book.create_sheet("Old")
    for row in (["Spring"], [], [None, "sku", "Bild", "since", "price"]):
        sheet.append(row)
    sheet.append([None, 123, A, datetime.date(2026, 3, 1), 9.5])
    sheet.append([None, 4006381333931.0, f" {B}", None, True])
    sheet["B4"].number_format = "00000"
    hidden.append([C])
    hidden.sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert table(tmp_path / "a.xlsx") == [
        {"source": A, "sku": "00123", "since": "2026-03-01", "price": "9.5"},
        {"source": B, "sku": "4006381333931", "since": "", "price": "TRUE"},
    ]
    assert "no column 'photo'" in refusal(tmp_path / "a.xlsx", column="photo")
    assert "damaged" in refusal(saved(tmp_path, {"cut.xlsx": (tmp_path / "a.xlsx").read_bytes()[:999]}))


COCO = {"info": {}, "licenses": [{"url": "https://licence.example/"}], "images": [{"file_name": "a.jpg"}]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(COCO), 'COCO.*"images"'),
        ("a.json", json.dumps(COCO, indent=2), "COCO"),
        ("a.json", json.dumps(ROWS)[:-9], "item 2 of its array is cut short"),
        ("a.json", json.dumps(ROWS) * 2, "more follows"),
        ("a.json", pd.DataFrame(ROWS).to_json(), "none of the fields"),
        ("a.csv", "url\nwww.shop.example/a.jpg\n//cdn.example/b\n", "None of the 2 rows.*lacks a scheme"),
        ("a.csv", "file_name\n1.jpg\n2.jpg\n", "None of the 2 rows.*1.jpg cannot be read"),
        ("a.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "old workbook"),
        ("a.NEF", b"x", "camera's raw file"),
    ],
)
def test_an_input_in_which_no_row_can_work_is_refused(tmp_path, name, content, cause):
    with pytest.raises(InferqError, match=cause):
        sources(saved(tmp_path, {name: content})).check()


def test_one_good_row_after_many_bad_ones_is_enough(tmp_path):
    path = saved(tmp_path, {"a.csv": "id,url\n" + "1,\n" * 5000 + f"2,{A}\n"})
    sources(path).check()
    assert len(entries(path)) == 5001


def test_messages_keep_a_hash_sign_in_a_name(tmp_path):
    assert "cat #1.jpg cannot be read" in entries(saved(tmp_path, {"a.csv": "url\ncat #1.jpg\n"}))[0].problem[1]
    assert refusal("dog #2?.jpg").startswith("dog #2?.jpg is neither")


def test_a_buffer_is_no_list_of_sources():
    from inferq.runs.input.given import sources_of

    for wrong in (io.BytesIO(b"url\n"), {"url": [A]}, 7, []):
        with pytest.raises(InferqError, match=r"[Ss]ources"):
            sources_of(wrong, 1000)


@pytest.mark.parametrize(
    ("name", "good", "failed"),
    [
        *((name, 2, 0) for name in ("parquet-shards", "hf-bytes.parquet", "list-cell.jsonl", "array.json")),
        ("data-uri.txt", 2, 0),
        ("comments.txt", 1, 0),
        ("cut-in-header.tar", 3, 1),
        ("shards", 15, 1),
        ("other-formats", 4, 1),
    ],
)
def test_the_shared_inputs(shared, name, good, failed):
    found = [bool(entry.problem) for entry in entries(shared / "inputs" / name)]
    assert (found.count(False), found.count(True)) == (good, failed)
