"""The dashboard and the alert rules of the manual, on a real Prometheus."""

import asyncio
import contextlib
import json
import math
import re
import subprocess
from pathlib import Path

import httpx
import yaml

from examples.shop.run import running_shop
from tests.support.programs import program, running
from tests.support.servers import free_port

FOLDER = Path(__file__).parents[2] / "docs" / "monitoring"
RULES = FOLDER / "alerts.yml"


def promtool(*words, **options):
    subprocess.run([program("promtool"), *words], check=True, **options)


def dashboard_queries():
    """With every variable at "All", as the dashboard opens."""
    dashboard = json.loads((FOLDER / "dashboard.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel["targets"]]
    values = {"__rate_interval": "1m"}
    for variable in dashboard["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            queries.append(f'count by ({match[2]}) ({match[1]} and {{{match[2]}!=""}})')
            values[variable["name"]] = variable["allValue"]
    return [re.sub(r"\$(\w+)", lambda name: values[name[1]], q) for q in queries]


@contextlib.asynccontextmanager
async def prometheus_scraping(url, folder):
    """A function that answers a query with its values."""

    async def ask(query):
        response = await api.get("/api/v1/query", params={"query": query})
        if response.status_code == 503:  # It listens before it is ready.
            return []
        assert response.is_success, response.text
        values = (float(row["value"][1]) for row in response.json()["data"]["result"])
        return [value for value in values if not math.isnan(value)]

    targets = [{"targets": [url.removeprefix("http://")]}]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "shop", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    command = [
        program("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{port}",
        "--scrape.discovery-reload-interval=100ms",
    ]
    with running(command, port):
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as api:
            yield ask


def test_every_alert_passes_a_test_in_which_it_fires():
    promtool("check", "rules", RULES)
    promtool("test", "rules", FOLDER / "alerts_test.yml")
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    stories = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    checks = [check for story in stories for check in story["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {
        rule["alert"] for rule in group["rules"] if "alert" in rule
    }


async def test_an_outage_of_the_shop_fills_the_dashboard_and_raises_alerts(tmp_path):
    async with (
        running_shop(tmp_path / "outbox.db") as shop,
        prometheus_scraping(shop.url, tmp_path) as ask,
        httpx.AsyncClient(base_url=shop.url, timeout=30) as customer,
    ):
        await customer.get("/products/1")
        shop.upstreams.modes.update(reviews="failing", notifications="failing")
        reviews = f'partition="{shop.urls["reviews"]}"'
        alerts = "UpstreamCircuitOpen", "UpstreamFailing", "UpstreamOnFallback"
        empty = dashboard_queries()
        empty += [f'ALERTS{{alertname="{name}", {reviews}}}' for name in alerts]
        give_up = asyncio.get_running_loop().time() + 60
        while empty and asyncio.get_running_loop().time() < give_up:
            await customer.get("/products/1")
            await customer.post("/checkout/1")
            await asyncio.sleep(0.1)
            if await ask("up == 1"):
                empty = [query for query in empty if not await ask(query)]
        assert empty == []
        assert not await ask(f'ALERTS{{partition="{shop.urls["payments"]}"}} > 0')
        scraped = await customer.get("/metrics")

    # Other collectors share the default registry, and their names are not ours to fix.
    ours = re.findall(r"(?m)^(?:# \w+ )?httpx_resilience_.*\n", scraped.text)
    promtool("check", "metrics", input="".join(ours), text=True)
    used = set(re.findall(r"(?<!:)httpx_resilience_\w+", RULES.read_text()))
    assert used <= {line.partition("{")[0] for line in ours}
