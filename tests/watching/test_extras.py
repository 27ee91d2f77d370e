import importlib
import sys

import pytest


@pytest.mark.parametrize(
    "extra, module",
    [("prometheus", "prometheus_client"), ("opentelemetry", "opentelemetry.metrics")],
)
def test_a_missing_extra_is_named(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"httpx_resilience.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf"httpx-resilience\[{extra}\]"):
        importlib.import_module(f"httpx_resilience.{extra}")
