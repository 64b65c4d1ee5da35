"""Runs that are brought up to date."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from embedding_reader import EmbeddingReader

import inferq
from inferq import InferqError
from inferq.runs.output import generations
from inferq.runs.output.folder import open_folder
from inferq.runs.output.load import own_storage
from tests.runs.catalogue import Shop, changes_of, counts_of, listed_in
from tests.runs.test_replacing import Dying, Killed
from tests.runs.test_sources import write_tar
from tests.support.pictures import picture
from tests.support.processes import file_limit, until, workers_of
from tests.support.stacks import bucket_keys, redis_of, s3_of
from tests.support.texts import assert_embeds


def update(q, shop, out, **options):
    return q.bulk(shop.export(), out, "light", update=True, **options).wait(60)


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_only_what_changed_is_computed(q, origin, tmp_path, out, validator):
    shop = Shop(origin, tmp_path, 300)
    shop.validator = validator
    update(q, shop, out, key="sku")
    shop.products = dict(random.Random(0).sample(list(shop.products.items()), 300)) | {"new": 500, "005": 501}
    del shop.products["006"]
    shop.titles["007"], shop.urls["008"] = "Another title", f"{origin.base}/p/008?signature=2"
    update(q, shop, out)
    table = shop.assert_in(out)
    assert table["title"].to_pylist() == list(map(shop.title, shop.products))
    assert table["row"].to_pylist() == list(range(300))
    assert sorted(shop.downloads) == (["005", "008", "new"] if validator else sorted(shop.products))
    assert counts_of(out) == (2, 4, 2, 1)
    assert changes_of(out, 1) == (["005", "007", "008", "new"], ["006"])
    assert changes_of(out, 2) == ([], [])
    assert not (out / ".update").exists()
    assert duckdb.sql(f"SELECT count(DISTINCT sku) FROM '{out}/metadata/*.parquet'").fetchall() == [(300,)]
    reader = EmbeddingReader(
        f"{out}/embeddings", "parquet_npy", metadata_folder=f"{out}/metadata", meta_columns=["sku"]
    )
    vectors, metadata = next(reader(1000, show_progress=False))
    assert metadata["sku"].tolist() == list(shop.products)
    np.testing.assert_array_equal(vectors, inferq.load_run(out)[0])


@pytest.mark.parametrize("where", ["local", "s3", "per image"])
def test_a_copy_that_follows_the_changes_equals_the_run(q, shop, out, s3_out, where):
    out, chance, copies = s3_out if where == "s3" else out, random.Random(where), [{}]
    for day in range(5):
        for _ in range(4):
            sku = f"{chance.randrange(16):03}"
            chance.choice([shop.products, shop.titles, shop.statuses]).pop(sku, None)
            shop.products[f"{chance.randrange(16):03}"] = chance.randrange(100)
        shop.titles[f"{chance.randrange(16):03}"], shop.statuses[f"{chance.randrange(16):03}"] = f"Day {day}", 404
        shop.products = dict(chance.sample(list(shop.products.items()), len(shop.products)))
        update(q, shop, out, key="sku", per_image=where == "per image" and not day)
        shop.assert_in(out, {sku: seed for sku, seed in shop.products.items() if sku not in shop.statuses})
        vectors, table = inferq.load_run(out)
        copies.append(
            {row["sku"]: (row["title"], each.tolist()) for row, each in zip(table.to_pylist(), vectors, strict=True)}
        )
        for since, copy in enumerate(map(dict, copies)):
            for batch in inferq.iter_changes(out, since):
                assert batch.generation == day + 1
                rows = zip(batch.table.to_pylist(), batch.vectors, strict=True)
                copy |= {row["sku"]: (row["title"], each.tolist()) for row, each in rows}
                for key in batch.removed:
                    copy.pop(key, None)
            assert copy == copies[-1]


def test_no_room_for_the_old_rows_is_named_and_loses_nothing(cli, q, origin, tmp_path, out):
    shop = Shop(origin, tmp_path, 100)
    update(q, shop, out, key="sku")
    before, shop.products["new"] = dict(shop.products), 500
    call = "embed", shop.export(), "-o", out, "--update"
    assert "Make room in TMPDIR" in cli(*call, prefix=file_limit(8000), status=1).stderr
    shop.assert_in(out, before)
    cli(*call)
    shop.assert_in(out)


def test_the_command(cli, shop, out):
    cli("embed", shop.export(), "--key", "SKU", "-m", "light", "-o", out)
    shop.products |= {"new": 50, "001": 51}
    assert "--update" in cli("embed", shop.export(), "-o", out, status=1).stderr
    done = cli("embed", shop.export(), "-o", out, "--update", "--trust-urls")
    assert "Generation 2: 1 row added or changed, 1 computed, 0 removed." in done.stdout
    assert shop.origin.requests == ["/p/new"]
    assert json.loads(cli("embed", shop.export(), "-o", out, "--update", "--json").stdout)["generation"] == 3
    shop.assert_in(out)
    cli("embed", shop.export(), "-o", out)
    assert (counts_of(out), shop.origin.requests) == ((3, 1, 1, 0), [])
    assert (
        "--key is given more than once"
        in cli("embed", shop.export(), "-o", out, "--key", "a", "--key=b", status=2).stderr
    )
    assert "more than once" in cli("runs", "list", "--limit", "1", "--limit", "2", status=2).stderr
    assert (
        "the input has image, sku, title"
        in cli("embed", shop.export(), "-o", out / "x", "--key", "id", status=1).stderr
    )


def test_empty_and_repeated_keys_fail(q, origin, listed, out, check):
    rows = [("a", 0), ("", 1), ("b", 2), (" a ", 3), ("=c", "gone")]
    manifest = listed(
        ["sku,url", *(f"{key},{origin.url(n) if n != 'gone' else origin.base}" for key, n in rows)], "x.csv"
    )
    for _ in range(2):
        q.bulk(manifest, out, "light", key="sku", update=True).wait(30)
        check(out, [0, None, 2, None, None])
        assert listed_in(out / "failures.csv") == [("", "bad_input"), ("a", "bad_input"), ("'=c", "fetch_failed")]
    assert counts_of(out) == (2, 0, 0, 0)


def test_without_a_key_rows_may_share_a_source_and_be_signed_again(q, origin, out, check):
    seeds = [0, 1, 1, 1, 2]
    for signature, expected in ((1, (1, 5, 5, 0)), (1, (2, 0, 0, 0)), (2, (3, 5, 0, 3))):
        q.bulk([f"{origin.url(n)}?s={signature}" for n in seeds], out, "light", update=True).wait(30)
        check(out, seeds)
        assert counts_of(out) == expected
    assert changes_of(out, 2, "source")[1] == [f"{origin.url(n)}?s=1" for n in range(3)]


def test_keys_keep_their_type(q, origin, tmp_path, out):
    for ids in ([1, 2, 3], [3, 1]):
        pq.write_table(pa.table({"id": ids, "url": list(map(origin.url, ids))}), tmp_path / "x.parquet")
        q.bulk(tmp_path / "x.parquet", out, "light", key="id", update=True).wait(30)
    assert changes_of(out, 1, "id") == ([], [2])


def test_a_passing_fault_keeps_the_vector(cli, q, shop, out):
    update(q, shop, out, key="sku")
    before = dict(shop.products)
    shop.products |= {"001": 51, "new": 52}
    shop.statuses = {"001": 503, "002": 404, "new": 503}
    done = cli("embed", shop.export(), "-o", out, "--update", status=3)
    assert "1 row could not be fetched and kept an older vector" in done.stdout
    shop.assert_in(out, {sku: seed for sku, seed in before.items() if sku != "002"})
    assert listed_in(out / "stale.csv") == [("001", "fetch_failed")]
    assert [key for key, _ in listed_in(out / "failures.csv")] == ["002", "new"]
    assert changes_of(out, 1) == ([], ["002"])
    shop.statuses = {}
    assert update(q, shop, out, trust_urls=True).stale == 0
    shop.assert_in(out)
    assert (changes_of(out, 1), (out / "stale.csv").exists()) == ((["001", "002", "new"], []), False)


@pytest.mark.parametrize(
    ("cause", "in_s3"), [("cut", False), ("other keys", False), ("refused", False), ("refused", True)]
)
def test_an_update_that_drops_over_half_needs_leave(q, shop, out, s3_out, cause, in_s3):
    out = s3_out if in_s3 else out
    update(q, shop, out, key="sku")
    before = dict(shop.products)
    left = dict(list(before.items())[:5])
    if cause == "refused":
        shop.statuses = dict.fromkeys(before.keys() - left.keys(), 403)
    else:
        left = shop.products = left | {f"x{n}": n for n in range(7 * (cause == "other keys"))}
    with pytest.raises(InferqError, match=r"drop 7 of the run's 12 rows.*--allow-shrink"):
        update(q, shop, out)
    shop.assert_in(out, before)
    update(q, shop, out, allow_shrink=True)
    shop.assert_in(out, left)
    assert len(changes_of(out, 1)[1]) == 7


def test_a_placeholder_is_not_taken_for_the_same_picture_and_is_warned_of(cli, q, shop, origin, out):
    shop.validator = "Last-Modified"
    update(q, shop, out, key="sku")
    manifest = shop.export()
    old = "Mon, 01 Jan 2001 00:00:00 GMT"
    origin.add(
        "/gone.png",
        lambda r: r.reply(b"", 304) if r.headers["If-Modified-Since"] else r.reply(picture(99), Last_Modified=old),
    )
    for sku in list(shop.products)[:5]:
        origin.add(f"/p/{sku}", lambda request: request.reply(b"", 302, Location="/gone.png?signature=secret"))
        shop.products[sku] = 99
    for _ in range(2):
        assert "5 URLs led to one picture" in cli("embed", manifest, "-o", out, "--update").stdout
        assert shop.assert_in(out)["fetched_from"].to_pylist() == [f"{origin.base}/gone.png"] * 5 + [None] * 7


@pytest.mark.parametrize("kind", ["files", "tar", "prefix", "objects"])
def test_files_and_objects(fragile, tmp_path, out, check, kind):
    folder, prefix = tmp_path / "in", f"pictures/{tmp_path.name}"
    folder.mkdir()

    def store(**seeds):
        for name, seed in seeds.items():
            (folder / f"{name}.bmp").write_bytes(data := picture(seed, kind="BMP"))
            os.utime(folder / f"{name}.bmp", (1e9, 1e9))
            s3_of(fragile).put_object(Bucket="inferq", Key=f"{prefix}/{name}.bmp", Body=data)
        names = sorted(each.name for each in folder.iterdir())
        tar = write_tar(tmp_path / "x.tar", {name: (folder / name).read_bytes() for name in names})
        objects = [f"s3://inferq/{prefix}/{name}" for name in names]
        return {"files": folder, "tar": tar, "prefix": f"s3://inferq/{prefix}/", "objects": objects}[kind]

    with inferq.Client(fragile.settings) as q:
        q.bulk(store(b=1, c=2, d=3), out, "light").wait(30)
        q.bulk(store(a=4, c=5, d=3), out, update=True).wait(30)
    check(out, [4, 1, 5, 3])
    assert counts_of(out) == (2, 2, 2, 0)
    for key in bucket_keys(fragile, prefix):
        s3_of(fragile).delete_object(Bucket="inferq", Key=key)


def test_texts(q, text_models, listed, out):
    long = "cat " * 60 + "a"
    q.bulk(
        listed(["id,title", "1,red", f"2,{long}", "3,dog"], "x.csv"),
        out,
        "words",
        text_column="title",
        key="id",
        prompt="query",
    ).wait(30)
    progress = q.bulk(listed(["title,id", "blue,3", f"{long},2", "red,1"], "x.csv"), out, update=True).wait(30)
    assert_embeds(inferq.load_run(out)[0], ["blue", long, "red"], "query: ")
    assert (counts_of(out), progress.truncated) == ((2, 1, 1, 0), 1)


def test_a_retry_is_a_generation_too(q, shop, out):
    shop.statuses = {"003": 404}
    update(q, shop, out, key="sku")
    shop.statuses = {}
    q.bulk(shop.export(), out, retry_failed=True).wait(30)
    assert changes_of(out, 1) == (["003"], [])
    shop.assert_in(out)


def test_a_copy_without_hidden_files_is_updated(q, shop, out):
    update(q, shop, out, key="sku")
    shutil.rmtree(out / ".parts")
    update(q, shop, out)
    assert (shop.downloads, counts_of(out)) == ([], (2, 0, 0, 0))


@pytest.mark.slow
def test_the_previous_state_stays_whatever_is_killed(fragile, fragile_cli, origin, tmp_path, out):
    shop = Shop(origin, tmp_path, 200)
    call = "embed", shop.export(), "-o", out, "-m", "light", "--key", "sku", "--update"
    fragile_cli(*call)
    before = dict(shop.products)
    shop.products = {sku: seed + 1 for sku, seed in reversed(before.items())}
    shop.urls["000"] = origin.url(1)
    shop.export(), origin.open.clear()
    command = fragile_cli.start(*call, stderr=subprocess.DEVNULL)
    until(lambda: len(list(out.glob(".update/.parts/*.json"))) == 3)
    for process in (command, *workers_of(fragile.settings.home)):
        process.kill()
    command.wait()
    redis_of(fragile).flushall()
    shop.assert_in(out, before)
    shop.downloads.clear(), origin.open.set()
    fragile_cli(*call)
    shop.assert_in(out)
    assert len(shop.downloads) < 64 and counts_of(out)[:2] == (2, 200)


def test_an_unfinished_update_gives_way_to_one_of_other_input(q, shop, origin, out):
    update(q, shop, out, key="sku")
    shop.urls["000"] = origin.silent()
    run = q.bulk(shop.export(), out, update=True)
    until(lambda: "/silent" in origin.requests)
    run.cancel()
    shop.urls, shop.products["new"] = {}, 40
    update(q, shop, out)
    shop.assert_in(out)
    assert counts_of(out) == (2, 1, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("in_s3", [False, True])
def test_a_kill_at_any_step_of_the_switch_leaves_the_new_state(q, stack, origin, tmp_path, s3_out, in_s3):
    shop, old, new = Shop(origin, tmp_path, 70), tmp_path / "old", tmp_path / "new"
    update(q, shop, old, key="sku")
    shop.products = dict(list(reversed(shop.products.items()))[:40])
    update(q, shop, shutil.copytree(old, new))
    shutil.copytree(new, old / ".update")
    with contextlib.closing(own_storage()) as storage:
        for changes in itertools.count():
            out = f"{s3_out}/{changes}/" if in_s3 else str(tmp_path / str(changes))
            folder = open_folder(out, lambda: storage)
            for path in filter(Path.is_file, old.rglob("*")):
                asyncio.run(folder.put(str(path.relative_to(old)), path.read_bytes()))
            with contextlib.suppress(Killed):
                asyncio.run(generations.put_in_place(Dying(folder, changes)))
                break
            shop.assert_in(out)
            assert len(changes_of(out, 1)[1]) == 30
        shop.assert_in(out)
        assert (changes > 8, asyncio.run(folder.names("embeddings"))) == (True, ["part-000000.npy"])


def test_a_reader_that_is_overtaken_says_so(q, origin, tmp_path, out):
    shop = Shop(origin, tmp_path, 70)
    update(q, shop, out, key="sku")
    next(parts := inferq.iter_run(out))
    update(q, shop, out)
    with pytest.raises(InferqError, match="updated meanwhile"):
        next(parts)
    with pytest.raises(InferqError, match="at generation 2"):
        next(inferq.iter_changes(out, 3))
