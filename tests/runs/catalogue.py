"""A shop's products: a manifest of them, and an origin that serves their pictures."""

import csv
import hashlib
import json

import inferq
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture


class Shop:
    """`products` has each one's seed, in the manifest's order. `validator` is the header that its origin gives."""

    def __init__(self, origin, folder, count):
        self.products = {f"{index:03}": index for index in range(count)}
        self.titles, self.urls, self.statuses = {}, {}, {}
        self.validator, self.downloads = "ETag", []
        self.origin, self._path = origin, folder / "products.csv"

    def _serve(self, request):
        sku = request.path.partition("?")[0].removeprefix("/p/")
        seed = self.products[sku]
        tags = {"ETag": f'W/"{seed}"', "Last-Modified": f"Mon, 01 Jan 2024 00:{seed // 60 % 60:02}:{seed % 60:02} GMT"}
        own = tags.get(self.validator)
        if sku in self.statuses:
            request.reply(b"", self.statuses[sku])
        elif own and own in (request.headers["If-None-Match"], request.headers["If-Modified-Since"]):
            request.reply(b"", 304, Content_Length=None)
        else:
            self.downloads.append(sku)
            request.reply(picture(seed), **({self.validator: own} if own else {}))

    def export(self):
        """Also forgets the requests so far."""
        self.origin.requests.clear(), self.downloads.clear()
        with self._path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["sku", "title", "image"])
            for sku in self.products:
                url = self.origin.add(f"/p/{sku}", self._serve)
                writer.writerow([sku, self.title(sku), self.urls.get(sku, url)])
        return self._path

    def title(self, sku):
        return self.titles.get(sku, f"Thing {sku}")

    def assert_in(self, out, products=None, seed=0):
        products = self.products if products is None else products
        vectors, table = inferq.load_run(out)
        assert table["sku"].to_pylist() == list(products)
        assert table["content_sha256"].to_pylist() == [
            hashlib.sha256(picture(n)).hexdigest() for n in products.values()
        ]
        for vector, own in zip(vectors, products.values(), strict=True):
            assert cosine(vector, light_embedding(picture(own), seed)) > 0.999
        return table


def changes_of(out, since, key="sku"):
    batches = list(inferq.iter_changes(out, since))
    assert all(len(each.vectors) == len(each.table) for each in batches)
    changed = [cell for each in batches for cell in each.table[key].to_pylist()]
    return sorted(changed), sorted(cell for each in batches for cell in each.removed)


def counts_of(out):
    """The generation, and its rows changed, computed and removed."""
    run = json.loads((out / "run.json").read_text())
    return run["generation"], *(run["changes"][name] for name in ("changed", "computed", "removed"))


def listed_in(path):
    with path.open(newline="") as file:
        return [(each["key"], each["code"]) for each in csv.DictReader(file)]
