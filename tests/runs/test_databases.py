"""The manual's examples keep real databases in step with a run."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import lancedb
import numpy as np
import psycopg
import pyarrow as pa
import pytest

import inferq
from inferq_ops.stack import programs
from inferq_ops.stack.services import free_port
from tests.ops.test_docs import blocks
from tests.support.processes import until

pytestmark = pytest.mark.slow


@pytest.fixture
def postgres():
    """It refuses to run as root, so it is installed where another user can reach it."""
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(programs.install(("postgresql", "pgvector"), installed := Path(folder, "programs")))
        port, user = free_port(), {"user": "nobody"} if os.getuid() == 0 else {}
        if user:
            shutil.chown(folder, "nobody")
        subprocess.run(
            [f"{installed}/bin/initdb", "-U", "shop", "-A", "trust", "--no-sync", f"{folder}/data"],
            check=True,
            cwd=folder,
            **user,
        )
        command = [
            f"{installed}/bin/postgres",
            "-D",
            f"{folder}/data",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            folder,
        ]
        with subprocess.Popen(command, cwd=folder, **user) as server:
            try:
                until(
                    lambda: (
                        subprocess.run([f"{installed}/bin/pg_isready", "-h", "127.0.0.1", "-p", str(port)]).returncode
                        == 0
                    )
                )
                yield f"postgresql://shop@127.0.0.1:{port}/postgres"
            finally:
                server.terminate()


def test_pgvector_and_lancedb_follow_a_run(q, shop, out, postgres, tmp_path):
    manual = {}
    exec("\n".join(blocks("docs/updates.md", "python")), manual)
    with psycopg.connect(postgres) as db:
        db.execute(
            "CREATE EXTENSION vector; CREATE TABLE products (sku text PRIMARY KEY, title text, embedding vector(24))"
        )
    schema = pa.schema({"sku": pa.string(), "title": pa.string(), "vector": pa.list_(pa.float32(), 24)})
    lance = lancedb.connect(tmp_path / "lance").create_table("products", schema=schema)
    days = [({"it's": 20}, None), ({"001": 21, "new": 22}, "002"), ({}, "it's"), ({}, None)]
    for since, (added, removed) in enumerate(days):
        shop.products |= added
        shop.products.pop(removed, None)
        shop.titles["003"] = f"Changed {min(since, 1)}"
        q.bulk(shop.export(), out, "light", key="sku", update=True).wait(30)
        reached = manual["sync_postgres"](out, postgres, since), manual["sync_lance"](out, lance, since)
        assert reached == (min(since + 1, 3),) * 2
        vectors, table = inferq.load_run(out)
        expected = {
            row["sku"]: (row["title"], each.tolist()) for row, each in zip(table.to_pylist(), vectors, strict=True)
        }
        with psycopg.connect(postgres) as db:
            rows = db.execute("SELECT sku, title, embedding::real[] FROM products").fetchall()
        for found in (rows, [each.values() for each in lance.to_arrow().to_pylist()]):
            assert {sku: (title, np.float32(vector).tolist()) for sku, title, vector in found} == expected
