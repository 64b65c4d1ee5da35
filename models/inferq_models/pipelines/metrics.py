"""The custom metrics of Triton's Python backend. As there, a series lasts as long as a model holds it."""

import itertools
import math
import re
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

from inferq.display import storable
from inferq.jobstore.leases import CustomMetric
from inferq_models.pipelines.exchange import TritonModelException

_NAME = re.compile(r"(?!inferq_)[A-Za-z_:][A-Za-z0-9_:]{0,199}")
_LABEL = re.compile(r"(?!__|(le|worker)$)[A-Za-z_][A-Za-z0-9_]*")
_MOST_SERIES = 1000

_lock = threading.Lock()
_series: WeakValueDictionary[tuple[object, ...], Metric] = WeakValueDictionary()


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if not _NAME.fullmatch(name) or kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(f"{name!r} needs a kind, and a Prometheus name that does not begin inferq_")
        self.name, self.description, self.kind = name, storable(description), kind

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> Metric:
        """Equal labels give the same series."""
        own = {name: storable(str(value)) for name, value in sorted((labels or {}).items())}
        if wrong := [name for name in own if not _LABEL.fullmatch(name)]:
            raise TritonModelException(f"{self.name} cannot have the label {wrong[0]!r}")
        if (buckets is None) == (self.kind == self.HISTOGRAM):
            raise TritonModelException(f"{self.name} is a {self.kind}. Histograms need buckets, and others take none")
        key, made = (self.name, *own.items()), Metric(self, own, buckets or ())
        with _lock:
            if any(each.family.name == self.name and each.family.kind != self.kind for each in _series.values()):
                raise TritonModelException(f"{self.name} exists already, as another kind of metric")
            if key not in _series and len(_series) >= _MOST_SERIES:
                raise TritonModelException(f"A worker keeps at most {_MOST_SERIES:,} series of custom metrics")
            return _series.setdefault(key, made)


class Metric:
    def __init__(self, family: MetricFamily, labels: dict[str, str], buckets: Sequence[float]) -> None:
        self.family, self._labels, self._value = family, labels, 0.0
        self._bounds = sorted({*map(float, buckets), math.inf})
        self._counts = [0] * len(self._bounds)

    def increment(self, value: float) -> None:
        self._needs("increment", MetricFamily.COUNTER, MetricFamily.GAUGE)
        if value < 0:
            self._needs("fall", MetricFamily.GAUGE)
        with _lock:
            self._value += float(value)

    def set(self, value: float) -> None:
        self._needs("set", MetricFamily.GAUGE)
        self._value = float(value)

    def observe(self, value: float) -> None:
        self._needs("observe", MetricFamily.HISTOGRAM)
        with _lock:
            self._value += float(value)
            self._counts[bisect_left(self._bounds, value)] += 1

    def value(self) -> float:
        self._needs("give one value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return self._value

    def _needs(self, action: str, *kinds: str) -> None:
        if self.family.kind not in kinds:
            raise TritonModelException(f"{self.family.name} is a {self.family.kind}, which cannot {action}")

    def report(self) -> CustomMetric:
        family, labels = self.family, self._labels
        samples = [("", labels, str(self._value))]
        if family.kind == family.HISTOGRAM:
            samples = [("_sum", labels, str(self._value)), ("_count", labels, str(sum(self._counts)))]
            for bound, count in zip(self._bounds, itertools.accumulate(self._counts), strict=True):
                samples.append(("_bucket", labels | {"le": str(bound).replace("inf", "+Inf")}, str(count)))
        return CustomMetric(name=family.name, description=family.description, kind=family.kind, samples=tuple(samples))


def report() -> tuple[CustomMetric, ...]:
    with _lock:
        return tuple(each.report() for each in _series.values())
