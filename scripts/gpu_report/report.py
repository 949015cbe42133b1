"""Runs the kit's program, and writes a Markdown file for each stage and a summary."""

import os
import shlex
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

KIT = Path(__file__).absolute().parents[2]
WINGBEAT = str(KIT / "bin/wingbeat")


class StageFailed(Exception):
    """Its message says in one line what was wrong."""


@dataclass
class Result:
    output: str
    # None if the command succeeded.
    problem: str | None


class Report:
    def __init__(self, folder: Path, models: Path, rehearsal: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.models, self.rehearsal = folder, models.absolute(), rehearsal
        self.file: TextIO | None = None
        self.summary = ["A rehearsal on the emulated GPU: no figure means anything."] * rehearsal

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with open(self.folder / f"{name}.md", "w") as self.file:
            self.write(f"\n# {name}\n")
            yield
        self.file = None

    def write(self, text: str) -> None:
        """Flushes at once, so that a run that is cut off loses nothing."""
        print(text, flush=True)
        if self.file:
            print(text, file=self.file, flush=True)

    def summarise(self, line: str) -> None:
        self.write(f"\n{line}")
        self.summary.append(line)

    def finish(self) -> None:
        text = "# Summary\n\n" + "".join(f"- {line}\n" for line in self.summary)
        (self.folder / "summary.md").write_text(text)
        print(f"\n{text}\nThe whole report is in {self.folder}.")

    def scaled(self, count: int) -> int:
        """A number of tokens, which a rehearsal cuts to a hundredth."""
        return max(count // 100, 2) if self.rehearsal else count

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        """For Wingbeat and Triton. PyTorch, in this process, never sees the emulated driver."""
        environment = {**os.environ, **(extra or {}), "WINGBEAT_REHEARSE": str(int(self.rehearsal))}
        if self.rehearsal:
            environment["LD_LIBRARY_PATH"] = str(KIT / "emulator")
        return environment

    def run(
        self,
        command: Sequence[str],
        seconds: float,
        variables: Mapping[str, str] | None = None,
        *,
        is_markdown: bool = False,
    ) -> Result:
        """Copies the command's output to the report as it comes."""
        settings = [f"{name}={value}" for name, value in (variables or {}).items()]
        shown = shlex.join([*settings, *command]).replace(f"{KIT}/", "")
        self.write(f"\n`{shown}`\n" + ("" if is_markdown else "\n```"))
        lines = []
        with subprocess.Popen(
            command,
            env=self.environment(variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # compute-sanitizer starts a process of its own, which must end with it.
            start_new_session=True,
        ) as process:
            assert process.stdout
            timed_out = threading.Event()

            def kill() -> None:
                if process.poll() is None:
                    timed_out.set()
                    os.killpg(process.pid, 9)

            # The emulator on a busy machine may take any time.
            limit = threading.Timer(seconds * (10 if self.rehearsal else 1), kill)
            limit.start()
            try:
                for line in process.stdout:
                    lines.append(line)
                    self.write(line.rstrip("\n"))
                process.wait()
            finally:
                limit.cancel()
                kill()
        if not is_markdown:
            self.write("```")
        problem = (
            f"`{shown}` ended with status {process.returncode}" if process.returncode else None
        )
        if timed_out.is_set():
            problem = f"`{shown}` was stopped after {seconds:.0f} s"
        return Result("".join(lines), problem)

    def bench(
        self, tables: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None
    ) -> str:
        """Adds these tables of `wingbeat bench gpu` to the report, and returns them."""
        command = [WINGBEAT, "bench", "gpu", *["--rehearse"] * self.rehearsal, *tables]
        result = self.run(command, seconds, variables, is_markdown=True)
        if result.problem:
            raise StageFailed(result.problem)
        return result.output
