"""The manual's Python examples run, and its account of `Config` is complete."""

import re

import pytest

from scull.inference import Config
from tools.harness.cache import REPOSITORY

PAGES = {
    page: (REPOSITORY / "docs" / page).read_text()
    for page in ("python.md", "models.md", "moving-from-paddle.md")
}
EXAMPLES = [
    pytest.param(code, id=f"{page}-{index}")
    for page, text in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_prints_what_its_comments_say(python, classifier, tmp_path, code):
    (tmp_path / "classifier").symlink_to(classifier)
    expected = re.findall(r"print\(.*\)  # (.*)", code)
    assert expected
    assert python("-c", code).stdout.splitlines() == expected


def test_every_setter_of_config_is_in_the_manual():
    verbs = "collect|delete|disable|enable|exp|load|mark|pass|set|switch|to|use_optimized"
    setters = {name for name in dir(Config) if re.match(f"({verbs})_", name)}
    text = PAGES["moving-from-paddle.md"]
    listed = set(re.findall(r"`(\w+)`", text + text.replace("onednn", "mkldnn")))
    assert len(setters) > 60
    assert setters - listed == set()
