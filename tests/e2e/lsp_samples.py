"""Finds lines of a Python or TypeScript repository that use a name from another of its files."""

import random
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

DEFINITION = re.compile(
    r"^(?: *(?:async )?def|class|export (?:async )?(?:function|class|const|type|interface)) (\w+)",
    re.MULTILINE,
)
# An import, a comment, or one name in a list of imports.
NOT_A_USE = re.compile(r"\s*(import |from |export .* from |#|//|/?\*|(type )?\w+,?$)")
SHORTEST_NAME = 6
LINES_PER_FILE = 6


@dataclass(frozen=True)
class Sample:
    path: Path
    above: str
    # The line is cut in two, at most three characters into the name.
    typed: str
    expected: str
    below: str


def samples(repository: Path, count: int, seed: int) -> list[Sample]:
    listed = ["git", "-C", str(repository), "ls-files", "-z", "*.py", "*.ts", "*.tsx"]
    names = subprocess.check_output(listed, text=True).split("\0")[:-1]
    texts = {repository / name: (repository / name).read_text() for name in names}
    defined_in = defaultdict(set)
    for path, text in texts.items():
        for name in DEFINITION.findall(text):
            defined_in[name].add(path)

    chance, found = random.Random(seed), []
    for path, text in texts.items():
        uses = [
            (line, word)
            for line in re.finditer(r"^.{1,120}$", text, re.MULTILINE)
            if not NOT_A_USE.match(line[0])
            # A name that is called, or whose attribute or type argument follows, is not prose.
            for word in re.finditer(rf"\b\w{{{SHORTEST_NAME},}}(?=[(<]|\.\w)", line[0])
            if len(defined_in[word[0]]) == 1 and path not in defined_in[word[0]]
        ]
        for line, word in chance.sample(uses, min(len(uses), LINES_PER_FILE)):
            cut = word.start() + chance.randint(0, 3)
            above, below = text[: line.start()], text[line.end() :]
            found.append(Sample(path, above, line[0][:cut], line[0][cut:], below))
    return chance.sample(found, min(len(found), count))
