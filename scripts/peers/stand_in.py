"""Gives a model fill-in-the-middle markers by renaming its last three special tokens.

Its suggestions are nonsense, but they take the time that a real model of its shape would take.
"""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def stand_in(model: str, folder: Path) -> Path:
    source, patterns = Path(model).resolve(), ["*.json", "*.safetensors", "merges.txt"]
    if not source.is_dir():
        source = Path(snapshot_download(model, allow_patterns=patterns))
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    names = [token["content"] for token in added]
    if any("fim" in name for name in names):
        return source
    if len(names) <= len(MARKERS):
        sys.exit(f"{model} has too few special tokens to stand in; leave `editing` out")
    folder.mkdir(exist_ok=True)
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        copy = folder / path.name
        copy.unlink(missing_ok=True)
        if path.suffix != ".json":
            copy.symlink_to(path)
            continue
        text = path.read_text()
        for name, marker in zip(names[-len(MARKERS) :], MARKERS, strict=True):
            text = text.replace(json.dumps(name), json.dumps(marker))
        copy.write_text(text)
    return folder


if __name__ == "__main__":
    print(stand_in(sys.argv[1], Path(sys.argv[2])))
