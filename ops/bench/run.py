"""Runs the benchmarks, each beside its peer, and prints a Markdown table. Linux only."""

import argparse
import json
from pathlib import Path

import bulk
import fleet
import gateway
import gpu
import images
import interfaces
import pipelines
import soak
import sources
import tensors
import texts
import updates
from rig import Rig

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(images.urls, images.stages, images.folder, images.large, images.jobs, images.dinov2, images.scaling),
        *(images.cold_start, tensors.tiny, tensors.durability, tensors.upload),
        *(bulk.long_lists, bulk.slow_network, bulk.sharing, bulk.resume, soak.soak, soak.records),
        *(updates.update, updates.update_scale, updates.two_models, updates.search),
        *(sources.sources, sources.sources_memory, sources.manifests, sources.encode),
        *(texts.text_bulk, texts.text_calls, fleet.fairness, fleet.scale, fleet.row_cost),
        *(gateway.gateway, pipelines.pipelines, interfaces.interfaces, interfaces.million, gpu.gpu),
    )
}


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{5 if 0.99 < value < 1 else 3}g}"


def line(row):
    if "cells" in row:
        return f"| {row['work']} | {', '.join(f'{name} {figure(ms)} ms' for name, ms in row['cells'].items())} | | | |"
    peer = f"{row['peer']}: {figure(row['theirs'])}" if row["peer"] else ""
    ratio = f"{row['ours'] / row['theirs']:.2f}" if row["peer"] else ""
    return f"| {row['work']} | {figure(row['ours'])} {row['unit']} | {peer} | {ratio} | {row['target'] or ''} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos")
    parser.add_argument("--peers", type=Path, required=True, help="the Python that has peers.txt installed")
    parser.add_argument("--infinity", type=Path, help="the Python that has peers-infinity.txt installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--update-rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--json", type=Path, help="add each result to this file, as a line of JSON")
    options = parser.parse_args()
    print("| Work | inferq | Beside | Ratio | Target |\n|---|---|---|---|---|")
    with Rig(options.photos, options.peers.absolute(), options.rounds) as rig:
        rig.update_rows = options.update_rows
        rig.infinity = options.infinity and options.infinity.absolute()
        for name in options.only:
            for row in BENCHMARKS[name](rig):
                print(line(row), flush=True)
                if options.json:
                    with options.json.open("a") as file:
                        print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
