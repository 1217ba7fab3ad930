"""The blocks of code in the docs."""

import re

from tests.helpers.support import ROOT


def blocks(text):
    """Each block's language and code."""
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def page(name):
    return (ROOT / "docs" / name).read_text()
