"""The one reader of package indexes."""

import json
import subprocess
import sys

import pytest

from private_network import serve_answers
from torchrepro.images.package_index import ABSENT, ABSENT_FROM_BUCKET, list_files
from torchrepro.util.errors import InfraError
from torchrepro.util.web import Downloader

WHEEL = "a_b-1.0-py3-none-any.whl"
JSON = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
FILE = {"filename": WHEEL, "url": WHEEL, "hashes": {"sha256": "ab"}, "requires-python": ">=3.9", "yanked": True}


def files_from(answer, absent=ABSENT):
    with serve_answers(answer) as server:
        return list_files(Downloader(""), server.url.replace("://", "://me:hidden@"), "A_b", absent)


@pytest.mark.parametrize(
    "answer",
    [
        (200, f'<a href="{WHEEL}#sha256=ab" data-requires-python="&gt;=3.9" data-yanked>a_b-1..&gt;</a>', {}),
        (200, json.dumps({"meta": {"api-version": "1.99"}, "name": "a-b", "files": [FILE]}), JSON),
    ],
)
def test_both_forms_of_a_page_give_the_same_file(answer):
    (file,) = files_from(answer)
    assert (file.name, str(file.version), file.sha256, file.requires_python) == (WHEEL, "1.0", "ab", ">=3.9")
    assert file.is_yanked and file.url.endswith(f"/a-b/{WHEEL}") and "hidden" not in repr(file)


def test_a_name_that_leads_out_of_its_folder_is_left_out():
    page = {"meta": {"api-version": "1.0"}, "name": "a-b", "files": [FILE | {"filename": "a_b-1.0-py3-none-../x.whl"}]}
    assert files_from((200, json.dumps(page), JSON)) == []


def test_a_refusal_means_no_such_project_only_from_a_bucket():
    assert files_from((404, "", {})) == files_from((403, "", {}), ABSENT_FROM_BUCKET) == []
    with pytest.raises(InfraError, match="status 403"):
        files_from((403, "", {}))


@pytest.mark.parametrize(
    "answer", [(200, "{}", JSON), (200, '<meta name="pypi:repository-version" content="2.0">', {})]
)
def test_a_page_that_cannot_be_understood_is_an_error_without_the_login(answer):
    with pytest.raises(InfraError, match="not a page of a package index") as raised:
        files_from(answer)
    assert "hidden" not in str(raised.value)


def test_the_libraries_load_only_for_a_page_and_do_without_soupsieve_as_on_another_host():
    code = f"""
import sys, torchrepro.images.wheel_index
assert {{"pypi_simple", "pydantic", "requests"}}.isdisjoint(sys.modules)
sys.modules["soupsieve"] = None
print(torchrepro.images.package_index.files_in("<a href={WHEEL}>", "", "a-b")[0].name)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (WHEEL, "")
