"""The manual's examples run, and its tables and links are whole."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

from inferq import Settings
from inferq.errors import Code
from inferq_ops.stack import LocalStack
from tests.gateway.serving import TOKEN, Gateway
from tests.support import graphs
from tests.support.pictures import picture
from tests.support.processes import Command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_the_examples_run_in_an_empty_home(origin, tmp_path, home):
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(("cat.jpg", "dog.jpg", "photos/a.jpg")):
        origin.add(f"/{name}", picture(seed, kind="JPEG"))
        (tmp_path / name).write_bytes(picture(seed, kind="JPEG"))
    (tmp_path / "urls.txt").write_text(f"{origin.base}/dog.jpg\n")
    graphs.save(tmp_path / "ranker.onnx", "g (float[N,4] x) => (float[N,4] logits) { logits = Neg(x) }")
    pages = (blocks(page, "python") for page in ("README.md", "docs/client.md", "docs/sharing.md", "docs/celery.md"))
    given = "from inferq import Client; redis_url = Client().settings.redis_url"
    program = "\n".join([given, *(block for page in pages for block in page), "test_thumbnails_embed(q)"])
    cli = Command(INFERQ_HOME=home, INFERQ_FETCH_ALLOW="127.0.0.1")
    for line in blocks("docs/start.md", "sh")[0].splitlines():
        cli(*shlex.split(line)[1:], cwd=tmp_path)
    with LocalStack(home=home, fetch_allow=["127.0.0.1"]):
        command = [sys.executable, "-c", program.replace("https://example.org", origin.base)]
        done = subprocess.run(command, env=cli.env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("(384,)") == 3
    assert (tmp_path / "backup/ranker.tar.gz").exists()


@pytest.mark.slow
def test_the_pages_on_bulk_runs_the_gateway_and_pipelines(own_cli, tmp_path):
    """Each example runs as it is written, after lines that make the names it takes for granted."""
    (tmp_path / "cat.jpg").write_bytes(picture(0, kind="JPEG"))
    (tmp_path / "products.csv").write_text("sku,image\n007,cat.jpg\n008,gone.jpg\n")
    graphs.save(
        tmp_path / "ranker.onnx", "g (float[N,4] x) => (float[N,2] y) { y = MatMul(x, w) }", w=np.eye(4, 2, dtype="f")
    )
    shutil.copytree(ROOT / "models/examples", tmp_path / "models/examples")
    env = own_cli.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(*command, status=0):
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    make_graphs, _, add_examples = blocks("docs/pipelines.md", "sh")[0].splitlines()
    run("bash", "-ec", make_graphs)
    up = own_cli.start("up", "--workers", "1", env={"INFERQ_ALLOW_PYTHON_MODELS": "1"})
    run("bash", "-c", f"until inferq env; do sleep 0.3; done; {add_examples}")
    run("bash", "-ec", blocks("docs/bulk.md", "sh")[0].splitlines()[0], status=3)

    job_id = """cut -d'"' -f4"""
    first_calls, upload, _ = blocks("docs/gateway.md", "sh")
    calls = re.sub(r"^(call /v1/jobs/embed \S+ \S+).*", rf"id=$(\1 | {job_id})", first_calls, flags=re.MULTILINE)
    script = calls.replace("/ID", "/$id") + f"inferq jobs wait $({upload.strip()} | {job_id})"
    assert '"state":"succeeded"' in run("bash", "-ec", script).stdout
    assert np.load(tmp_path / "cat.npy").shape == (384,)

    variables = json.loads(own_cli("env", "--json").stdout)
    given = f"""import duckdb, hmac, json, time, numpy as np, tritonclient.http
token = {variables["INFERQ_TOKEN"]!r}
inputs = [tritonclient.http.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), "f"))]"""
    address = variables["INFERQ_GATEWAY_URL"].removeprefix("http://")
    program = [
        given,
        *blocks("docs/bulk.md", "python"),
        *blocks("docs/sources.md", "python"),
        *(f"assert duckdb.sql({line!r}).fetchall()" for line in blocks("docs/bulk.md", "sql")[0].splitlines()),
        *(block.replace("127.0.0.1:8000", address) for block in blocks("docs/gateway.md", "python")),
        "assert result.as_numpy('y').tolist() == [[1, 1]] and table['sku'].to_pylist() == ['007']",
        *blocks("docs/models.md", "python")[:2],
        *(block for block in blocks("docs/pipelines.md", "python") if "q.infer" in block),
    ]
    assert "TextIOWrapper" not in run(sys.executable, "-Wd", "-c", "\n".join(program)).stderr
    up.terminate()


def test_every_command_line_in_the_manual_parses():
    import typer

    from inferq_ops.cli import app

    lines = [
        line
        for page in PAGES
        for block in blocks(page, "(?:sh|bash|console)")
        for line in block.replace("\\\n", " ").splitlines()
    ]
    calls = [
        words[words.index("inferq") + 1 :] for line in lines if "inferq" in (words := shlex.split(line, comments=True))
    ]
    assert len(calls) > 15
    for words in calls:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        known = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, words


def test_every_setting_and_error_code_is_described():
    described = (ROOT / "docs/settings.md").read_text()
    for name in Settings.model_fields:
        assert f"`{'' if name.startswith('aws_') else 'INFERQ_'}{name.upper()}`" in described
    assert all(f"`{code}`" in (ROOT / "docs/client.md").read_text() for code in typing.get_args(Code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


@pytest.mark.slow
def test_the_page_on_text(stack, cli, tmp_path):
    (tmp_path / "rows.csv").write_text("sku,title\n1,red scarf\n")
    cli(*shlex.split(blocks("docs/text.md", "sh")[0])[1:], cwd=tmp_path)
    assert np.load(tmp_path / "titles/embeddings/part-000000.npy").shape == (1, 384)
    checks = "assert scores[0] > scores[1] and vectors[0] @ reply.data[0].embedding > 0.999"
    with Gateway(stack) as gateway:
        env = cli.env | {"INFERQ_GATEWAY_URL": gateway.url, "INFERQ_TOKEN": TOKEN}
        subprocess.run(
            [sys.executable, "-c", "\n".join([*blocks("docs/text.md", "python"), checks])], env=env, check=True
        )
