import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferq import InferqError
from tests.runs.reading import entries, table

A, B = "https://shop.example/a.jpg", "https://shop.example/b?w=1&sig=x%2Fy"
CLEAN = [{"source": A, "id": "00123", "caption": "red, round"}, {"source": B, "id": "00124", "caption": "blue"}]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="list.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        f'id,url,caption\n00123,{A},"red, round"\n00124,{B},blue\n',
        f'\ufeffid,url,caption\r\n00123,{A},"red, round"\r\n00124,{B},blue',
        f'id,url,caption\r00123,{A},"red, round"\r00124,{B},blue\r',
        f"id;URL;caption\n00123;{A};red, round\n00124;{B};blue\n",
        f"sep=;\nid;Produktbild;caption\n00123;{A};red, round\n00124;{B};blue\n",
        f"id\turl\tcaption\n00123\t{A}\tred, round\n00124\t{B}\tblue\n",
        f'\n\nid,url,caption\n,,\n00123,{A},"red, round"\n\n  \n00124,{B},blue\n,,\n',
        f'Spring catalogue\nExported 2026-03-01\n\nid,url,caption\n00123,{A},"red, round"\n00124,{B},blue\n',
        f'Images\nid,url,caption\n00123,{A},"red, round"\n00124,{B},blue\n',
        f'Spring catalogue,,\nid,Bild,caption\n00123,{A},"red, round"\n00124,{B},blue\n',
        f' id , url , caption \n 00123 , {A} , "red, round" \n00124,\u00a0{B} ,blue \n',
        f',id,url,caption,,\n,00123,{A},"red, round",,\n,00124,{B},blue,,\n',
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(saved, text):
    assert table(saved(text)) == CLEAN
    assert table(saved(gzip.compress(text.encode()), "list.csv.gz")) == CLEAN


def test_a_table_with_no_header_loses_no_row(saved):
    assert table(saved(f"1,oops\n2,{A}\n3,{B}\n")) == [
        {"source": source, "column1": number} for number, source in (("1", "oops"), ("2", A), ("3", B))
    ]


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
@pytest.mark.parametrize("heading", ["url\n", "Image URL\r\n", "My pictures\n\nURL\n"])
def test_commas_in_a_list_of_urls_stay(saved, name, heading):
    urls = [f"https://cdn.example/w_100,h_100/{number}.jpg" for number in range(3)]
    assert table(saved(heading + "\n".join(urls), name)) == [{"source": url} for url in urls]
    assert table(saved("\n".join(urls), "bare.txt")) == [{"source": url} for url in urls]


def test_empty_and_malformed_rows_are_failures(saved):
    found = entries(
        saved(f"id,url\n1,\n2,htp://x/a.jpg\n3,{A}\n4,http://\n5,nonsense\n6,gone.jpg\n7,{A},extra\n8,{B}\n")
    )
    codes = [entry.problem and entry.problem[0] for entry in found]
    assert codes == ["bad_input", "bad_input", None, "bad_input", "bad_input", "fetch_failed", "bad_input", None]


def test_a_stray_quote_swallows_no_rows(saved):
    path = saved(f'caption\turl\n"Never closed\t{A}\n"Hello" she said\t{B}\n"two\nlines"\t{A}\n', "list.tsv")
    assert [row["caption"] for row in table(path)] == ['"Never closed', '"Hello" she said', "two\nlines"]


def test_a_quote_that_a_later_caption_closes_swallows_no_rows(saved):
    texts = ["plain", '"Keep going', *["middle"] * 1000, 'Print 5x7"', "last"]
    lines = [f"{A}?n={number}\t{text}\n" for number, text in enumerate(texts)]
    assert [row["caption"] for row in table(saved("".join(["url\tcaption\n", *lines]), "list.tsv"))] == texts
    with pytest.raises(InferqError, match="line 4 opens a quote that line 1,005 closes"):
        table(saved("".join(["\nurl\tcaption\n", *lines]).replace("\t", ",")))
    assert len(table(saved(f'"{A}\n{A}\n{A}"\n{B}\n', "list.txt"))) == 4


def test_the_shared_captions_with_quotes(shared):
    assert [row["source"] for row in table(shared / "inputs/quotes.tsv")] == [f"img/{row}.jpg" for row in range(5)]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_quoted_cells_may_hold_lines_and_addresses(tmp_path, delimiter):
    texts = ["red, round\nsweet, ripe", f"{A}\n{A}\n{B}", f"Front, {A}\nBack, {B}", "x" * 200_000 + ',\n"y"']
    with (tmp_path / "list.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("url", "text", "id"), *((A, each, 7) for each in texts)])
    assert [row["text"] for row in table(tmp_path / "list.csv", column="url")] == texts


def test_a_cell_over_the_limit_is_refused(saved):
    with pytest.raises(InferqError, match="line 3 has a cell of over 8 MB"):
        table(saved(f'url,text\n{A},a\n{B},"{"x" * 8_000_001}"\n'))


def test_two_columns_of_urls_need_a_choice(saved):
    path = saved(f"id,front,back\n1,{A},{B}\n")
    with pytest.raises(InferqError, match=r"id, front, back; name one with --column"):
        table(path)
    with pytest.raises(InferqError, match="no column 'side'"):
        table(path, column="side")
    assert table(path, column="BACK") == [{"source": B, "id": "1", "front": A}]


def test_columns_do_not_clash_with_the_metadata(saved):
    assert table(saved(f"url,Source,row,tag,tag\n{A},flickr,7,x,y\n")) == [
        {"source": A, "Source_1": "flickr", "row_1": "7", "tag": "x", "tag_1": "y"}
    ]


def test_relative_paths_start_at_the_manifest(saved, tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a b.jpg").write_bytes(b"abc")
    found = entries(saved(f"pictures/a b.jpg\n{(tmp_path / 'pictures/a b.jpg').as_uri()}\n", "list.txt"))
    assert [(entry.path, entry.size) for entry in found] == [(tmp_path / "pictures/a b.jpg", 3)] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"url,name\n{A},café\n".encode("cp1252"), "--encoding"),
        (f"url\n{A}\n".encode("utf-16"), "--encoding"),
        (b"PK\x03\x04rest", "workbook"),
        (gzip.compress(f"{A}\n".encode() * 9000)[:-20], "ended before"),
    ],
)
def test_what_cannot_be_read_says_why(saved, content, cause):
    with pytest.raises(InferqError, match=cause):
        table(saved(content))


def test_json_lines_keep_their_types(saved):
    rows = [{"url": A, "id": "00123", "n": 1, "tags": ["a"], "exif": {}}, {"url": B, "n": 2, "late": True}]
    path = saved("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)) + "\n{broken\n", "list.jsonl")
    assert table(path)[:2] == [
        {"source": A, "id": "00123", "n": 1, "tags": ["a"], "exif": "{}", "late": None},
        {"source": B, "id": None, "n": 2, "tags": None, "exif": None, "late": True},
    ]
    assert entries(path)[2].problem == ("bad_input", "The line is not a JSON object.")


def test_a_json_column_that_changes_type_becomes_text(saved):
    lines = [json.dumps({"url": A, "id": number if number < 1000 else f"x{number}"}) for number in range(1001)]
    assert [row["id"] for row in table(saved("\n".join(lines), "list.jsonl"))[-2:]] == ["999", "x1000"]


def test_parquet_keeps_its_types(tmp_path):
    pq.write_table(pa.table({"id": pa.array([1, 2], pa.int16()), "link": [A, None]}), tmp_path / "list.parquet")
    assert table(tmp_path / "list.parquet") == [{"source": A, "id": 1}, {"source": "", "id": 2}]


captions = st.text(st.sampled_from('ab 0é,;|\t"\n='), max_size=12).map(str.strip)


@given(st.lists(captions, min_size=1, max_size=8), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, delimiter, ending):
    rows = [{"source": f"{A}?n={number}", "caption": text} for number, text in enumerate(texts)]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=ending).writerows(
        [("caption", "url"), *((row["caption"], row["source"]) for row in rows)]
    )
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(file.getvalue().encode())
    assert table(path) == rows


unquoted = st.sampled_from(["plain", '"opens', 'closes"', '"', '""', '"both"', '"a" b', 'a "b" c', '"x""', ""])


@settings(max_examples=400)
@given(st.lists(unquoted, min_size=1, max_size=8), st.sampled_from(",;\t"), st.integers(0, 2), st.booleans())
def test_quotes_in_unquoted_captions_lose_no_row_in_silence(tmp_path_factory, texts, delimiter, at, header):
    def line(url, *others):
        return delimiter.join([*others[:at], url, *others[at:]]) + "\n"

    urls = [f"{A}?n={number}" for number in range(len(texts))]
    path = tmp_path_factory.getbasetemp() / "joined.csv"
    path.write_text(line("url", "caption", "id") * header + "".join(map(line, urls, texts, "12345678", strict=False)))
    try:
        found = [entry.source for entry in entries(path)]
    except InferqError as error:
        found = re.search(r"line (\d+) opens a quote", error.message)
        assert delimiter != "\t"
        assert texts[int(found[1]) - 1 - header].startswith('"')
    else:
        assert found == urls
