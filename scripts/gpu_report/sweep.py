"""The `sweep` stage: times the other values of each tuning choice."""

from .report import Report


def run(report: Report) -> None:
    output = report.bench(["sweep", "drafts", "split"], 400)
    report.summary += [line for line in output.splitlines() if line.startswith("Best for ")]
