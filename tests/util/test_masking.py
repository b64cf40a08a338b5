import base64
import html
import json
import shlex
from urllib.parse import quote, quote_plus
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrepro.util.masking import Mask
from torchrepro.util.text import without_credentials

TOKEN = "hf_Qx7Lm2Zp9Rt4Vb8Nc3Kd6"
SPELLINGS = (
    str,
    repr,
    ascii,
    json.dumps,
    html.escape,
    shlex.quote,
    quote_plus,
    lambda text: quote(quote(text, ""), ""),
    lambda text: html.escape(html.escape(repr(text))),
    lambda text: json.dumps(repr(text.encode())),
    lambda text: text.encode("ascii", "xmlcharrefreplace").decode(),
)


@given(st.text("&<>\"'\\/ %+é😀\t\n#;a1", max_size=6), st.sampled_from(SPELLINGS))
def test_a_secret_is_masked_in_any_spelling(middle, spell):
    masked = Mask([f"open{middle}sesame"]).text(f"got {spell(f'open{middle}sesame')}.")
    assert "open" not in masked and "sesame" not in masked


@given(st.lists(st.sampled_from([b"se", b"cr et", b"s", b"ecr", b"et", b" ", b"\n", b"secr et"])))
def test_a_secret_is_masked_wherever_the_chunks_are_cut(chunks):
    mask = Mask(["secr et"])
    assert b"".join(map(mask.output, mask.whole_pieces(chunks))) == b"".join(chunks).replace(b"secr et", b"***")


@pytest.mark.parametrize(
    ("secret", "printed", "hidden"),
    [
        ("http://me:p%40ssword@proxy:9", "it is p@ssword", "ssword"),
        ("me:pa55word@proxy:9", f"Basic {base64.b64encode(b'me:pa55word').decode()}", "bWU6"),
        (TOKEN, base64.b64encode(f"user:{TOKEN}".encode()).decode(), "bTJacDlS"),
        ("https://host/x?sv=1&sig=abcdefghij", "sig is abcdefghij", "abcdefghij"),
        ("first line\nsecond line", "E   first line\nE   second line", "line"),
        (TOKEN, f"'{TOKEN[:12]}...{TOKEN[-9:]}' != ''", "Lm2Zp"),
        (TOKEN, f"test_x.py::T::test_a[{TOKEN}]", "Lm2Zp"),
    ],
)
def test_the_parts_of_a_secret_are_masked(secret, printed, hidden):
    assert hidden in printed and hidden not in Mask([secret]).text(printed)


def test_an_ordinary_word_is_masked_without_harm_to_ids_and_structure():
    mask = Mask(["test", "false", "failed"])
    line = "test/test_x.py::T::test_a[test] the latest is"
    assert mask.text(f"{line} test") == f"{line} ***"
    xml = b'<testcase classname="test.T" name="test"><failure message="test">a &amp; test</failure></testcase>'
    case = ElementTree.fromstring(mask.file("a.xml", xml))
    assert case.attrib == {"classname": "test.T", "name": "test"}
    assert (case[0].get("message"), case[0].text) == ("***", "a & ***")
    event = {"kind": "failed", "test": "test", "running": False, "message": "it\nfailed"}
    assert json.loads(mask.file("events.jsonl", json.dumps(event).encode())) == event | {"message": "it\n***"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("get 'https://me:p@ss@host/a.json?sig=x&b=c' now", "get 'https://host/a.json' now"),
        ("--proxy=me:pw@host:9", "--proxy=host:9"),
        ("Cannot fetch https://host/a?token=x.", "Cannot fetch https://host/a."),
        *((text, text) for text in ("git@host:a/b.git", "quay.io/a:b@sha256:12ab", "lambda x:x@w.T", "a?b=c")),
    ],
)
def test_an_address_loses_its_login_and_its_query(text, shown):
    assert without_credentials(text) == shown
