"""Runs whose rows come from a program, from inside other files, or from another store."""

import io
import json
import shutil
import zipfile

import boto3
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import inferq
from inferq_ops.cli.run_display import Pace, describe
from tests.runs.catalogue import changes_of, counts_of, listed_in
from tests.runs.test_sources import write_tar
from tests.support import graphs
from tests.support.pictures import picture
from tests.support.processes import until
from tests.support.servers import PASSWORD, Servers


def opened(seed):
    return Image.open(io.BytesIO(picture(seed)))


TABLES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy arrow": lambda rows: pa.Table.from_pylist(rows).to_reader(2),
    "duckdb": lambda rows: duckdb.connect().from_arrow(pa.Table.from_pylist(rows)),
    "generator": lambda rows: (row for row in rows),
    "tuples": lambda rows: pd.DataFrame(rows).itertuples(index=False),
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_or_rows_from_python(q, origin, out, check, make):
    for column, cells in {"url": map(origin.url, range(3)), "image": map(picture, range(3))}.items():
        rows = [{"sku": at, column: cell, "tags": ["a"], "name": f"n{at}"} for at, cell in enumerate(cells)]
        q.bulk(make(rows), out, "light", key="sku").wait(30)
        assert check(out, range(3)).select(["sku", "tags", "name"]).to_pylist()[2] == {
            "sku": 2,
            "tags": ["a"],
            "name": "n2",
        }
        shutil.rmtree(out)


def test_columns_and_images_from_python(q, origin, tmp_path, check):
    (tmp_path / "2.png").write_bytes(picture(2))
    urls = list(map(origin.url, range(3)))
    given = [
        pd.Series(urls),
        pl.Series(urls),
        pa.array(urls),
        [opened(0), np.asarray(opened(1)), tmp_path / "2.png"],
        pd.DataFrame({"id": [1, "b", None], "photo": list(map(opened, range(3)))}),
        pl.DataFrame({"images": [urls[:2], urls[2:]], "kind": pl.Series(["a", "b"], dtype=pl.Categorical)}),
    ]
    for at, sources in enumerate(given):
        q.bulk(sources, tmp_path / str(at), "light").wait(30)
        check(tmp_path / str(at), range(3))


def test_an_update_of_bytes_and_lists_goes_by_key(q, out, check):
    q.bulk(
        [{"sku": "a", "images": [picture(0), picture(1)]}, {"sku": "b", "images": [picture(2)]}],
        out,
        "light",
        key="sku",
    ).wait(30)
    today = [{"sku": "b", "images": [picture(2), picture(3)]}, {"sku": "a", "images": [picture(0)]}]
    q.bulk(today, out, update=True).wait(30)
    check(out, [2, 3, 0])
    assert (counts_of(out)[2:], changes_of(out, 1)[1]) == ((1, 1), ["a#1"])
    assert q.search(out, picture(3), 1)[0].key == "b#1"


def test_the_command_reads_archives_and_bytes_and_the_report_shows_them(own_cli, cli, tmp_path, out, check):
    write_tar(tmp_path / "a.tar", {"0.png": picture(0), "1.png": picture(1)})
    write_tar(tmp_path / "b.tar.gz", {"2.png": picture(2)})
    with zipfile.ZipFile(tmp_path / "c.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/3#.png", picture(3))
    pq.write_table(pa.table({"image": [picture(4)]}), tmp_path / "d.parquet")
    cli("embed", "a.tar", "b.tar.gz", "c.zip", "d.parquet", "-m", "light", "-o", out, cwd=tmp_path)
    check(out, range(5))
    assert "could not" not in cli("runs", "report", out).stderr
    page = (out / "report.html").read_text()
    assert page.count('src="data:image/jpeg') == 25


def test_a_damaged_shard_is_listed_and_drops_no_rows_in_an_update(q, tmp_path, out, check):
    (folder := tmp_path / "shards").mkdir()
    shards = [write_tar(folder / f"{at}.tar", {f"{at}{n}.png": picture(2 * at + n) for n in (0, 1)}) for at in range(3)]
    whole = shards[1].read_bytes()
    shards[1].write_bytes(whole[:700])
    q.bulk(folder, out, "light").wait(30)
    check(out, [0, 1, None, 4, 5])
    assert listed_in(out / "failures.csv") == [(str(shards[1]), "bad_input")]
    shards[1].write_bytes(whole)
    q.bulk(folder, out, update=True).wait(30)
    shards[1].write_bytes(whole[:700])
    with pytest.raises(inferq.JobFailed, match=r"1\.tar cannot be read.*--allow-shrink"):
        q.bulk(folder, out, update=True).wait(30)
    check(out, range(6))


def test_failures_are_counted_while_their_part_waits(q, origin, listed, out):
    origin.open.clear()
    run = q.bulk(listed([*[origin.base + "/gone", origin.url(1)] * 3]), out, "light")
    progress = until(lambda: (found := run.progress()).failed == 3 and found, 4)
    assert (progress.done + progress.saved, progress.state) == (3, "running")

    pace = Pace()
    rates = [pace.note(tick / 4, 200 * min(tick, 8)) for tick in range(40)]
    assert describe(progress, rates[8], pace.stalled_for(2.5)).endswith("800/s, 1.0 s left, 3 failed")
    assert describe(progress, rates[-1], pace.stalled_for(10)) == "3 of 6, none finished for 8.0 s, 3 failed"
    origin.open.set()
    assert (run.wait(30).failed, run.progress().embedded) == (3, 3)


@pytest.mark.slow
def test_sources_in_another_store_behind_proxy_variables(own_cli, origin, tmp_path, check):
    """The command's own stack is one store. The variables name a proxy that only counts requests."""
    with Servers(tmp_path) as servers:
        endpoint = servers.minio()["INFERQ_S3_ENDPOINT"]
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="inferq", aws_secret_access_key=PASSWORD
        )
        for bucket in ("mine", "open"):
            s3.create_bucket(Bucket=bucket)
        s3.put_object(Bucket="mine", Key="photos/0.png", Body=picture(0))
        s3.put_object(Bucket="open", Key="set/part-0.csv", Body=b"url\n../1.png\ns3://mine/secret.png\n../none.png\n")
        s3.put_object(Bucket="open", Key="set/_SUCCESS", Body=b"{}")
        s3.put_object(Bucket="open", Key="1.png", Body=picture(1))
        s3.put_object(Bucket="mine", Key="secret.png", Body=picture(2))
        public = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        public["Resource"] = ["arn:aws:s3:::open", "arn:aws:s3:::open/*"]
        s3.put_bucket_policy(Bucket="open", Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]}))
        (tmp_path / "aws").write_text(f"[work]\naws_access_key_id = inferq\naws_secret_access_key = {PASSWORD}\n")
        env = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), origin.base) | {
            "NO_PROXY": "",
            "no_proxy": "",
        }
        env["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "aws")

        model, preprocess = graphs.light(tmp_path)
        own_cli("models", "add", "light", model, "--preprocess", preprocess, env=env)
        call = "embed", "s3://mine/photos/", "s3://open/set/", "--allow-fetch", "s3://open", "-m", "light", "-o"
        said = own_cli(*call, tmp_path / "out", env=env, status=1).stderr
        assert "nothing at s3://mine/photos in http://127.0.0.1" in said
        assert "INFERQ_SOURCE_STORES" in said

        stores = {"s3://mine": {"endpoint": endpoint}, "s3://open/": {"endpoint": endpoint}}
        said = own_cli(*call, tmp_path / "out", env=env | {"INFERQ_SOURCE_STORES": json.dumps(stores)}, status=1).stderr
        assert f"asked at {endpoint}, with no credentials" in said

        stores["s3://mine"]["profile"] = "work"
        said = own_cli(*call, tmp_path / "out", env=env | {"INFERQ_SOURCE_STORES": json.dumps(stores)}, status=3).stdout
    check(tmp_path / "out", [0, 1, None, None])
    assert [code for _, code in listed_in(tmp_path / "out/failures.csv")] == ["fetch_denied", "fetch_failed"]
    assert f"none.png does not exist in {endpoint}, with no credentials" in said
    assert origin.requests == []
    assert "left to boto3" not in (tmp_path / "home/logs/worker.log").read_text()
