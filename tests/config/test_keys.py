"""keys.toml, and the page that is made from it."""

from jaxrl_lm.config import KEYS, find_key, may_change
from jaxrl_lm.config._keys import TOPICS
from tests.config import page

ENTRIES = [(name, entry) for topic in TOPICS.values() for name, entry in topic.items() if name != "note"]


def test_the_page_is_current():
    assert page.PAGE.read_text(encoding="utf-8") == page.current(), "Run python -m tests.config.page."


def test_each_key_is_defined_once_and_behaves_as_its_entry_says():
    assert len(ENTRIES) == len(dict(ENTRIES)) > len(KEYS)
    for name, entry in ENTRIES:
        assert entry["meaning"] and entry.keys() <= {"kind", "default", "may_change", "meaning"}, name
        assert may_change(name) == entry.get("may_change", False), name
        assert (find_key(name) is None) == ("kind" not in entry), name
        if "kind" in entry and "default" in entry:
            assert find_key(name).kind.accepts(entry["default"]), name
