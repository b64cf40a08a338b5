import pytest

from torchrepro.probe.metric import NoNumber, number_in


@pytest.mark.parametrize(
    ("output", "number"),
    [("x=1\nx=-2.5e-3", -0.0025), ("x=1,234.5", 1234.5), ("y=7", 7), ("x=0", 0)]
    + [(text, None) for text in ("x=nan", "x=inf", "x=1e999", "x=1,5", "x=fast", "z=1", " x=1")],
)
def test_the_number_is_that_of_the_last_match(output, number):
    found = number_in(output, r"^x=(\S+)$|^y=(\d+)")
    assert isinstance(found, NoNumber) if number is None else found == number
