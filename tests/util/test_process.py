from hypothesis import given
from hypothesis import strategies as st

from torchrepro.util.process import redacted


@given(st.lists(st.sampled_from([b"se", b"cret", b"s", b"ecre", b"t", b" ", b"secret"])))
def test_a_secret_is_hidden_wherever_the_chunks_are_cut(chunks):
    assert b"".join(redacted(chunks, [b"secret"])) == b"".join(chunks).replace(b"secret", b"***")
