"""Writes the graphs of the example models into their folders: `python make_graphs.py [--no-download]`."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

LAYERS, HEADS, WIDTH, VOCABULARY, LONGEST = 4, 4, 256, 256, 1024


def save(folder, graphs, weights):
    """Writes graphs, given in ONNX's text syntax, that all point into one weights.bin."""
    tensors = []
    with (folder / "weights.bin").open("wb") as file:
        for name, values in weights.items():
            tensor = onnx.numpy_helper.from_array(values.astype(np.float32), name)
            onnx.external_data_helper.set_external_data(tensor, "weights.bin", file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
            tensors.append(tensor)
    for name, text in graphs.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {name} {text}')
        model.graph.initializer.extend(tensors)
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())


def shared_weights(repository):
    def graph(rows):
        return f"""(float[{rows}, 96] rows) => (float[16] sums) <int64[1] first = {{0}}> {{
            products = MatMul(rows, matrix)
            sums = ReduceSum <keepdims = 0> (products, first) }}"""

    graphs = {"full": graph(128), "increment": graph(8)}
    save(repository / "shared_weights/1", graphs, {"matrix": np.full((96, 16), 0.5)})


def _layer(n, incremental):
    """From `x{n}` to `x{n + 1}`. A lone new token may see all the others, so it needs no mask."""
    lines = [f"normal{n} = LayerNormalization(x{n}, gain)"]
    for part in ("queries", "keys", "values"):
        lines += [
            f"flat_{part}{n} = MatMul(normal{n}, to_{part}{n})",
            f"split_{part}{n} = Reshape(flat_{part}{n}, by_head)",
            f"new_{part}{n} = Transpose <perm = [1, 0, 2]> (split_{part}{n})",
        ]
    for part in ("keys", "values"):
        past = f"past_{part}{n}, " if incremental else ""
        lines.append(f"{part}{n} = Concat <axis = 1> ({past}new_{part}{n})")
    return f"""{" ".join(lines)}
        turned{n} = Transpose <perm = [0, 2, 1]> (keys{n})
        scores{n} = MatMul(new_queries{n}, turned{n})
        visible{n} = {f"Identity(scores{n})" if incremental else f"Add(scores{n}, mask)"}
        shares{n} = Softmax(visible{n})
        heads{n} = MatMul(shares{n}, values{n})
        rows{n} = Transpose <perm = [1, 0, 2]> (heads{n})
        joined{n} = Reshape(rows{n}, by_token)
        attended{n} = MatMul(joined{n}, mix{n})
        middle{n} = Add(x{n}, attended{n})
        again{n} = LayerNormalization(middle{n}, gain)
        wide{n} = MatMul(again{n}, widen{n})
        active{n} = Relu(wide{n})
        change{n} = MatMul(active{n}, narrow{n})
        x{n + 1} = Add(middle{n}, change{n})
    """


def _transformer(incremental):
    def cache(prefix, length):
        names = (f"{prefix}{part}{n}" for n in range(LAYERS) for part in ("keys", "values"))
        return "".join(f", float[{HEADS}, {length}, {WIDTH // HEADS}] {name}" for name in names)

    inputs = f"int64[1] tokens, int64[1] positions{cache('past_', 'P')}"
    mask = """column = Reshape(positions, upright)
        later = Less(column, positions)
        mask = Where(later, never, zero)"""
    return f"""({inputs if incremental else "int64[T] tokens, int64[T] positions"})
        => (float[1, {VOCABULARY}] logits{cache("", "L")})
        <int64[3] by_head = {{-1, {HEADS}, {WIDTH // HEADS}}}, int64[2] by_token = {{-1, {WIDTH}}},
         int64[2] upright = {{-1, 1}}, int64[1] last = {{-1}}, float never = {{-1e9}}, float zero = {{0}}> {{
        meanings = Gather(token_table, tokens)
        places = Gather(position_table, positions)
        x0 = Add(meanings, places)
        {"" if incremental else mask}
        {"".join(_layer(n, incremental) for n in range(LAYERS))}
        newest = Gather(x{LAYERS}, last)
        logits = MatMul(newest, to_logits) }}"""


def generator(repository):
    """An untrained transformer: its tokens mean nothing, but each depends on all that came before."""
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        return random.normal(0, rows**-0.5, (rows, columns))

    weights = {
        "token_table": random.normal(size=(VOCABULARY, WIDTH)),
        "position_table": random.normal(size=(LONGEST, WIDTH)),
        "gain": np.ones(WIDTH),
        "to_logits": matrix(WIDTH, VOCABULARY),
    }
    for n in range(LAYERS):
        weights |= {f"{name}{n}": matrix(WIDTH, WIDTH) for name in ("to_queries", "to_keys", "to_values", "mix")}
        weights |= {f"widen{n}": matrix(WIDTH, 4 * WIDTH), f"narrow{n}": matrix(4 * WIDTH, WIDTH)}
        weights[f"to_queries{n}"] /= (WIDTH // HEADS) ** 0.5
    save(repository / "generator/1", {"full": _transformer(False), "step": _transformer(True)}, weights)


def text_embedding(repository):
    for name, target in (("onnx/model.onnx", "minilm/1/model.onnx"), ("tokenizer.json", "tokenizer/1/tokenizer.json")):
        (repository / target).parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), repository / target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-download", action="store_true", help="leave out the text model, which is on the hub")
    download, here = not parser.parse_args().no_download, Path(__file__).parent
    shared_weights(here)
    generator(here)
    if download:
        text_embedding(here)
