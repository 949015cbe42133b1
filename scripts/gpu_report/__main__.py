"""Checks and times a GPU in stages, and stops at the first stage that fails."""

import argparse
import importlib
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from .report import Report, StageFailed

STAGES = {
    "check": "the kernels against the reference, up to real sizes (about 90 s)",
    "serve": "whole models through Triton and the proxy, against transformers (about 4 min)",
    "speed": "requests through the server, beside the GPU's limits and PyTorch (about 4 min)",
    "sweep": "the other values of each tuning choice (about 3 min)",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gpu-report",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name}  {text}" for name, text in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all, in order")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu-report"),
        metavar="DIR",
        help="where the report is written (default: %(default)s)",
    )
    parser.add_argument(
        "--models",
        type=Path,
        default=Path(tempfile.gettempdir()) / "wingbeat-gpu-models",
        metavar="DIR",
        help="where 33 GB of random checkpoints are kept between runs (default: %(default)s)",
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny models on the emulated GPU")
    arguments = parser.parse_intermixed_args()
    for stage in arguments.stages:
        if stage not in STAGES:
            parser.error(f"there is no stage {stage!r}; use {', '.join(STAGES)}, or --out DIR")
    return arguments


def run_stage(report: Report, stage: str) -> bool:
    started = time.monotonic()
    problem = None
    with report.stage(stage):
        try:
            # Only two stages need PyTorch, so each is imported when its turn comes.
            importlib.import_module(f".{stage}", __package__).run(report)
        except StageFailed as failure:
            problem = str(failure)
        except ModuleNotFoundError as missing:
            problem = (
                f"it needs PyTorch and transformers, and {sys.executable} has no {missing.name}"
            )
        except Exception as error:
            report.write(f"```\n{traceback.format_exc()}```")
            problem = f"{type(error).__name__}: {error}"
        verdict = f"{'FAILED' if problem else 'passed'} in {time.monotonic() - started:.0f} s"
        report.summarise(f"**{stage} {verdict}**" + (f": {problem}" if problem else ""))
    return problem is None


def main() -> int:
    arguments = parse_arguments()
    # An outer time limit then stops the servers too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = Report(arguments.out, arguments.models, arguments.rehearse)
    try:
        return 0 if all(run_stage(report, stage) for stage in arguments.stages or STAGES) else 1
    finally:
        report.finish()


if __name__ == "__main__":
    sys.exit(main())
