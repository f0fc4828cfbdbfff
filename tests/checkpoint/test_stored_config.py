"""Parsing the config text that a checkpoint stores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config
from mmengine.config import config as config_module
from yapf.yapflib.yapf_api import FormatCode

from mlt_mm.checkpoint.stored_config import (
    format_config,
    parse_config,
    parse_config_leniently,
    read_stored_config,
)
from mlt_mm.utils.errors import UsageError

from ..helpers import RECIPES

LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@pytest.mark.parametrize("name", RECIPES)
def test_read_stored_config_parses_yapf_formatted_text(name, monkeypatch):
    cfg = Config.fromfile(RECIPES[name])
    monkeypatch.setattr(config_module, "FormatCode", lambda text, **options: (text, False))
    unformatted_text = cfg.pretty_text
    monkeypatch.setattr(config_module, "FormatCode", FormatCode)  # conftest.py disables it for speed
    formatted_text = cfg.pretty_text
    assert formatted_text != unformatted_text
    assert read_stored_config({"meta": {"cfg": formatted_text}}, "file") == cfg.to_dict()


@given(LITERALS)
def test_format_config_round_trips_any_literal(value):
    assert read_stored_config({"meta": {"cfg": format_config({"key": value})}}, "file") == {"key": value}


def test_parse_config_accepts_expressions_only_when_lenient():
    text = "clip = dict(bounds=[(0, inf)], names={'a': open('marker', 'w')})"
    assert parse_config_leniently(f"import os\n{text}") == {
        "clip": dict(bounds=[(0, "inf")], names={"a": "open('marker', 'w')"})
    }
    with pytest.raises(UsageError, match="The text contains more than plain values"):
        parse_config(text, "The text")
