"""Writes the parts that are missing or stale. Importing torch is slow, so only a part does that."""

import fcntl
import hashlib
import importlib
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
FOR_TESTS = ["tiny-llama", "tiny-editor", "fauxpilot", "families", "gguf-files", "quantised"]
FOR_TESTS += ["tiny-hybrid", "templates", "real", "qwen-shaped"]
PARTS = [*FOR_TESTS, "qwen-shaped-large", "hybrid-shaped"]
SHARED = ["common.py", "sample.txt", "../../scripts/requirements/oracle.txt"]


def update(data: Path, part: str) -> None:
    module = part.replace("-", "_")
    sources = b"".join((HERE / name).read_bytes() for name in [f"{module}.py", *SHARED])
    digest = hashlib.sha256(sources).hexdigest()
    folder, draft = data / part, data / f"{part}.draft"
    with (data / f"{part}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = folder / ".stamp"
        if stamp.exists() and stamp.read_text() == digest:
            return
        print(f"writing {folder}", file=sys.stderr)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        importlib.import_module(module).write(draft)
        (draft / stamp.name).write_text(digest)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)


def main(data: Path, parts: list[str]) -> None:
    for unknown in set(parts) - set(PARTS):
        sys.exit(f"there is no part named {unknown}; the parts are {', '.join(PARTS)}")
    data.mkdir(parents=True, exist_ok=True)
    for part in parts or FOR_TESTS:
        update(data, part)
        print(data / part)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
