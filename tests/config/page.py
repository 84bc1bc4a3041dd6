"""Writes the tables of docs/config.md from jaxrl_lm/config/keys.toml: `python -m tests.config.page`."""

from pathlib import Path

from jaxrl_lm.config._keys import TOPICS

PAGE = Path(__file__).parents[2] / "docs/config.md"
_END_OF_PROSE = "-->\n"


def _row(name, entry):
    star = " *" if entry.get("may_change") else ""
    default = "" if name.endswith(".KEY") else f"`{entry.get('default')}` "
    return f"| `{name}`{star} | {default}| {entry['meaning']} |\n"


def current():
    """The page's prose as it stands, followed by a table for each topic."""
    text = PAGE.read_text(encoding="utf-8").partition(_END_OF_PROSE)[0] + _END_OF_PROSE
    for title, topic in TOPICS.items():
        text += f"\n## {title}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n"
        text += "".join(_row(name, entry) for name, entry in topic.items() if name != "note")
        text += f"\n{topic['note']}\n" if "note" in topic else ""
    return text


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
