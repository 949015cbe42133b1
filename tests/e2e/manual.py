"""The plugins' settings, as docs/editors.md gives them."""

from servers import ROOT

ADDRESS = "http://localhost:5000"
MODEL_NAME = '"Qwen/Qwen2.5-Coder-1.5B"'


def documented_settings() -> dict[str, str]:
    """The first block of code under each third-level heading."""
    sections = (ROOT / "docs/editors.md").read_text().split("\n### ")[1:]
    return {
        section.split("\n")[0]: section.split("```")[1].split("\n", 1)[1].rstrip()
        for section in sections
    }
