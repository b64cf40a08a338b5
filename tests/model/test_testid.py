import pytest

from torchrepro.model.testid import TestId, case_of, file_of, is_case

FILE = "test/test_nn.py"


@pytest.mark.parametrize(
    ("text", "owner", "name", "dotted", "junit"),
    [
        (FILE, "", "", "", (FILE, "")),
        (f"{FILE}::test_a", "", "test_a", "test_a", (FILE, "test_a")),
        (f"{FILE}::A::test_a", "A", "test_a", "A.test_a", (f"{FILE}::A", "test_a")),
        (f"{FILE}::A::B::test_a", "A::B", "test_a", "A.B.test_a", (f"{FILE}::A", "B::test_a")),
        (f"{FILE}::test_a[aten::add]", "", "test_a[aten::add]", "test_a[aten::add]", (FILE, "test_a[aten::add]")),
        (f"{FILE}::A::test_a[x::y]", "A", "test_a[x::y]", "A.test_a[x::y]", (f"{FILE}::A", "test_a[x::y]")),
    ],
)
def test_an_id_is_taken_apart_and_put_together_again(text, owner, name, dotted, junit):
    test = TestId.parse(text)
    assert (test.module, test.owner, test.name, test.dotted, test.as_junit()) == ("test_nn", owner, name, dotted, junit)
    assert (file_of(text), case_of(text), is_case(text)) == (test.file, test.case, bool(name))
    assert str(test) == text
