"""Real Prometheus loads the alerts, and runs every query against a real replica and proxy."""

import json
import re
import subprocess
import urllib.parse
import urllib.request

import yaml
from manifests import daemon, find
from servers import ROOT, TOOLS, free_ports, oracle, triton
from wire import complete, eventually

BIN = TOOLS / "prometheus/usr/bin"
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
[GROUP] = yaml.safe_load(ALERTS.read_text())["groups"]

FIRST_TOKEN = 'wingbeat_proxy_time_to_first_token_seconds_bucket{model="m", editor="true", le="%s"}'
HEALTHY = {
    'wingbeat_model_info{model="m", fingerprint="a"}': "1x90",
    'wingbeat_model_info{model="m", fingerprint="b"}': "0x90",
    'wingbeat_proxy_responses_total{route="/infill", status="200"}': "0+100x90",
    'wingbeat_proxy_responses_total{route="/infill", status="503"}': "0x90",
    'wingbeat_proxy_responses_total{route="/health", status="503"}': "0+100x90",
    FIRST_TOKEN % "0.5": "0+99x90",
    FIRST_TOKEN % "1.0": "0+100x90",
    FIRST_TOKEN % "+Inf": "0+100x90",
    'wingbeat_requests_queued{model="m"}': "1x90",
    'wingbeat_preemptions_total{model="m"}': "0x90",
}
FAULTS = {
    "WingbeatNoReplica": {'wingbeat_model_info{model="m", fingerprint="a"}': "0x90"},
    "WingbeatRequestsFail": {
        'wingbeat_proxy_responses_total{route="/infill", status="503"}': "0+5x90"
    },
    "WingbeatSuggestionsAreSlow": {FIRST_TOKEN % "0.5": "0+90x90"},
    "WingbeatQueueIsLong": {'wingbeat_requests_queued{model="m"}': "9x90"},
    "WingbeatCacheIsTooSmall": {'wingbeat_preemptions_total{model="m"}': "0+60x90"},
    "WingbeatReplicasHaveDifferentWeights": {
        'wingbeat_model_info{model="m", fingerprint="b"}': "1x90"
    },
}


def test_each_alert_fires_on_its_own_fault_and_on_no_other(tmp_path):
    def case(firing, changes):
        series = [{"series": name, "values": each} for name, each in (HEALTHY | changes).items()]
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "80m", "exp_samples": samples}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    assert set(FAULTS) == {rule["alert"] for rule in GROUP["rules"]}
    cases = [case([], {}), *(case([name], changes) for name, changes in FAULTS.items())]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run([BIN / "promtool", "check", "rules", ALERTS], check=True)
    subprocess.run([BIN / "promtool", "test", "rules", tmp_path / "cases.yaml"], check=True)


def test_every_metric_exists_and_every_panel_has_data(tmp_path):
    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    [scaling] = find("cpu", "HorizontalPodAutoscaler", "triton")["spec"]["metrics"]
    names = set(re.findall(r"wingbeat_\w+", json.dumps([DASHBOARD, GROUP, scaling])))
    assert len(names) > 10
    port, metrics = free_ports(2)

    def query(expression):
        expression = expression.replace("$model", "code").replace("$__rate_interval", "1m")
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.urlopen(url) as reply:
            return [float(each["value"][1]) for each in json.load(reply)["data"]["result"]]

    def has_data():
        for suffix in [None, ")"]:
            complete(server, "a b c " * 40, suffix=suffix, max_tokens=40, ignore_eos=True)
        # A ratio or a quantile of nothing is NaN, which fails this comparison.
        return all(any(value >= 0 for value in query(panel)) for panel in panels)

    flags = [f"--model=code={oracle('tiny-llama')}", "--device=cpu", "--kv-cache-size=16MiB"]
    with triton(*flags, "--threads=1", f"--metrics-address=127.0.0.1:{metrics}") as server:
        targets = [{"targets": [server.metrics, f"127.0.0.1:{metrics}"]}]
        config = {
            "global": {"scrape_interval": "500ms"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "wingbeat", "static_configs": targets}],
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        options = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]
        options.append(f"--web.listen-address=127.0.0.1:{port}")
        log = tmp_path / "prometheus.log"
        with daemon(BIN / "prometheus", *options, port=port, log=log):
            eventually(lambda: "Server is ready" in log.read_text())
            eventually(lambda: query("sum(up)") == [2])
            eventually(has_data)
            assert [name for name in names if not query(name)] == []
