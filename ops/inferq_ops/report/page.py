"""Lays a run's report out as one HTML page that loads nothing and runs nothing."""

import base64
from collections.abc import Mapping
from html import escape

from inferq.display import printable, redact
from inferq.errors import InferqError
from inferq.locations import is_url
from inferq.runs.output.state import RunFile
from inferq.runs.search import Match
from inferq_ops.cli.run_summary import counted, duration, limit_of, rate
from inferq_ops.report.neighbours import Sheet

Thumbnails = Mapping[str, bytes | InferqError]

TITLE = "inferq run: "
_STYLE = """
:root { color-scheme: light dark; --faint: light-dark(#5b6470, #a0a9b5); --panel: light-dark(#f1f3f6, #23272e);
  --accent: light-dark(#2563c9, #79a9f5); --bad: light-dark(#b3261e, #f2948c) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2.2rem 0 .4rem }
p { margin: .4rem 0; overflow-wrap: anywhere }
.faint, dt, th, figcaption { color: var(--faint) } .bad { color: var(--bad) }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(9rem, 1fr)); gap: .6rem; margin: 1.2rem 0 }
dl div { background: var(--panel); border-radius: .5rem; padding: .6rem .9rem } dd { margin: 0; font-size: 1.35rem }
table { border-collapse: collapse; width: 100% } th { font-weight: normal; text-align: left }
td, th { padding: .35rem 1rem .35rem 0; border-bottom: 1px solid var(--panel); vertical-align: top }
td:last-child { overflow-wrap: anywhere } .number { text-align: right; white-space: nowrap; width: 1% }
progress { width: min(18rem, 55%); accent-color: var(--accent); margin-right: .6rem }
.line { display: grid; grid-template-columns: repeat(6, minmax(0, 1fr)); gap: .6rem; margin: .9rem 0 }
figure { margin: 0 }
.text { overflow: hidden; overflow-wrap: anywhere; padding: .5rem; box-sizing: border-box; font-size: .8rem }
figure img, .absent, .text { width: 100%; aspect-ratio: 1; border-radius: .4rem; background: var(--panel) }
figure img { display: block; object-fit: contain } .absent { display: grid; place-items: center; color: var(--faint) }
figure:first-child > :first-child { outline: 3px solid var(--accent); outline-offset: -1px }
figcaption { font-size: .78rem; margin-top: .2rem }
figcaption span { display: block; white-space: nowrap; overflow: hidden; text-overflow: ellipsis }
@media (max-width: 40rem) { .line { grid-template-columns: repeat(3, minmax(0, 1fr)); margin: 1.6rem 0 } }
"""


def render(run: RunFile, out: str, sheet: Sheet, thumbnails: Thumbnails) -> str:
    title = _text(out.rstrip("/").rpartition("/")[2])
    shape = " × ".join(map(str, run.shape)) + f" values per {run.noun}" if run.shape else "embeddings of varying shape"
    state = "" if run.state == "succeeded" else f'<p class="bad">This run is unfinished: {_text(run.state)}.</p>'
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{TITLE}{title}</title><style>{_STYLE}</style></head><body>
<h1>{TITLE}{title}</h1>
<p class="faint">{_text(run.sources)} · {_text(run.ref)} · {shape}</p>
{state}{_figures(run)}{_speed(run)}{_failures(run)}{_neighbours(run, sheet, thumbnails)}
</body></html>
"""


def _figures(run: RunFile) -> str:
    counts = run.counts
    figures = {
        "Rows": "not yet known" if counts.rows is None else f"{counts.rows:,}",
        "Embedded": f"{counts.embedded:,}",
        "Failed": f"{counts.failed:,}",
    }
    if counts.skipped:
        figures["Files passed over"] = f"{counts.skipped:,}"
    if run.stages and run.stages.seconds:
        figures |= {"Working time": duration(run.stages.seconds), "Rate": rate(run.stages.rows / run.stages.seconds)}
    return f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in figures.items())}</dl>"


def _speed(run: RunFile) -> str:
    if (stages := run.stages) is None:
        return ""
    found = limit_of(run)
    verdict = (
        f"<b>{_text(found.finding)}</b> {_text(found.remedy)}"
        if found
        else "The run was too short to tell, or no stage was busy."
    )
    rows = [
        ("Fetch", stages.fetch_seconds, '<span class="faint">many at once</span>'),
        (
            "Decode",
            stages.decode_seconds,
            f'<progress value="{stages.decode_busy:.3f}"></progress>{stages.decode_busy:.0%}',
        ),
        (
            "Model",
            stages.model_seconds,
            f'<progress value="{stages.model_busy:.3f}"></progress>{stages.model_busy:.0%}',
        ),
    ]
    body = "".join(f'<tr><td>{name}<td class="number">{duration(each)}<td>{busy}' for name, each, busy in rows)
    workers = counted(stages.workers, "worker")
    head = f'<tr><th style="width:5rem">Stage<th class="number">Per {run.noun}<th>Busy, on {workers}'
    return f"<h2>What limited the speed</h2><p>{verdict}</p><table>{head}{body}</table>"


def _failures(run: RunFile) -> str:
    if not run.counts.failed:
        return ""
    rows = [(each.count, _text(each.code), _text(each.message)) for each in run.causes]
    if others := run.counts.failed - sum(each.count for each in run.causes):
        rows.append((others, "", "Other causes"))
    body = "".join(f'<tr><td class="number">{count:,}<td>{code}<td>{message}' for count, code, message in rows)
    return (
        "<h2>Why rows failed</h2><p>failures.csv lists them all, and <code>--retry-failed</code> tries them again.</p>"
        f'<table><tr><th class="number">Rows<th>Code<th>One example{body}</table>'
    )


def _neighbours(run: RunFile, sheet: Sheet, thumbnails: Thumbnails) -> str:
    if not sheet.lines:
        return ""
    among = f"all {sheet.searched:,}" if sheet.searched >= run.counts.embedded else f"a sample of {sheet.searched:,}"
    lines = "".join(
        f'<div class="line">{"".join(_figure(each, at == 0, thumbnails) for at, each in enumerate(line))}</div>'
        for line in sheet.lines
    )
    return (
        "<h2>Nearest neighbours</h2>"
        f"<p>Each framed sample is followed by the {run.noun}s nearest to it by cosine, among {among}.</p>{lines}"
    )


def _figure(match: Match, is_sample: bool, thumbnails: Thumbnails) -> str:
    source = escape(redact(match.source) if is_url(match.source) else printable(match.source))
    name = source.removesuffix("?...").rstrip("/").rpartition("/")[2]
    found = thumbnails.get(match.source)
    if found is None:
        picture, name = f'<div class="text">{escape(printable(match.source, 300))}</div>', ""
    elif isinstance(found, InferqError):
        picture = f'<div class="absent" title="{_text(found.message)}">not shown</div>'
    else:
        picture = f'<img alt="{name}" src="data:image/jpeg;base64,{base64.b64encode(found).decode()}">'
    label = f"row {match.row:,}" if match.key == match.source.strip() else _text(match.key)
    label, name = label if is_sample else f"<b>{match.cosine:.3f}</b> · {label}", _text(match.title) or name
    return (
        f'<figure>{picture}<figcaption title="{source}"><span>{label}</span><span>{name}</span></figcaption></figure>'
    )


def _text(text: str) -> str:
    return escape(printable(text))
