"""`--help` and `--version`, of every command."""

import re
import subprocess
import tomllib

from servers import ROOT, WINGBEAT


def output(*words):
    return subprocess.check_output([WINGBEAT, *words], text=True, timeout=60)


def commands(*words):
    yield words
    listed = output(*words, "--help").partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (?!help)(\S+)", listed, re.M):
        yield from commands(*words, name)


def test_every_command_gives_the_version_and_explains_each_of_its_options():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    found = list(commands())
    assert {("serve",), ("bench", "serving")} <= set(found)
    for words in found:
        assert output(*words, "--version").split()[1] == version
        about, _, rest = output(*words, "-h").partition("Usage:")
        assert about.strip(), words
        # An entry's text follows its name on the same line or the next.
        for entry in re.split(r"\n(?= {2,6}[-<\[])", rest)[1:]:
            _, *explanation = re.split(r"\s{2,}", entry.partition("\n\n")[0].strip())
            assert explanation and not explanation[0].startswith("["), (words, entry)
