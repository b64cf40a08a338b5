"""Which packages are swapped and with which others, which releases are tried, and what the report says."""

import shlex

import pytest
from packaging.version import Version

from torchrepro.answers.findings import Finding
from torchrepro.answers.packages import CulpritPackage
from torchrepro.bisect.packages.environment import Distribution, PackageDiff, PythonEnvironment
from torchrepro.bisect.packages.index import releases_in
from torchrepro.bisect.packages.releases import between
from torchrepro.images.package_index import files_in
from torchrepro.report.bisect_markdown import package_blocks
from torchrepro.triage.result import PackageChange


def environment(*packages, python="3.12.4"):
    abi = "cp" + "".join(python.split(".")[:2])
    by_name = {package.name.lower(): package for package in packages}
    return PythonEnvironment(python=python, abi=abi, platform="linux-x86_64", glibc="2.34", packages=by_name)


def package(name, version, *requires, module=None, **more):
    return Distribution(name, version, requires, modules=frozenset([module or name]), **more)


def test_packages_that_need_each_others_versions_are_swapped_together_and_the_likeliest_first():
    good = environment(
        package("attrs", "1", "zope>=9; extra == 'test'", "zope>=9; python_version < '3.10'", "not a requirement"),
        package("mpmath", "1.3"),
        package("pytorch-triton", "3.1", module="triton"),
        package("sympy", "1.13", "mpmath<1.4"),
        package("zope", "1"),
        package("torch", "2.5"),
    )
    bad = environment(
        package("attrs", "2"),
        package("mpmath", "1.4"),
        package("triton", "3.2"),
        package("sympy", "1.14", "mpmath"),
        package("zope", "2"),
        package("torch", "2.6", "sympy"),
    )
    diff = PackageDiff(good, bad)
    groups = diff.groups("AttributeError: module 'zope' has no attribute 'x'")
    assert list(map(sorted, groups)) == [["zope"], ["mpmath", "sympy"], ["attrs"], ["pytorch-triton", "triton"]]
    assert [sorted(part) for part in diff.inseparable(diff.swappable) if len(part) > 1] == [
        ["pytorch-triton", "triton"]
    ]


def test_only_what_runs_on_the_bad_images_python_is_swapped():
    def packages(version):
        native, new = {"is_for_one_python": True}, {"requires_python": ">=3.13" if version == "1" else ""}
        return package("numpy", version, **native), package("scipy", version, **new), package("sympy", version)

    diff = PackageDiff(environment(*packages("1"), python="3.13.1"), environment(*packages("2")))
    assert (diff.changed, diff.swappable) == (["numpy", "scipy", "sympy"], {"sympy"})
    assert "numpy" in PackageDiff(environment(*packages("1"), python="3.12.1"), environment(*packages("2"))).swappable


def test_another_build_of_a_version_differs_and_another_spelling_does_not():
    good = environment(package("Jinja2", "3", digest="a"), package("triton", "3", digest="a"), package("six", "1"))
    bad = environment(
        package("jinja2", "3", digest="a"), package("triton", "3", digest="b"), package("six", "1", digest="c")
    )
    assert PackageDiff(good, bad).changed == ["triton"]


def test_each_release_has_its_best_wheel_for_this_python_or_none():
    links = {
        "a_b-1.0-py3-none-any.whl": "",
        "a_b-1.0-cp312-cp312-manylinux2014_x86_64.whl#sha256=ab": "",
        "a_b-1.1-cp313-cp313-manylinux_2_28_x86_64.whl": "",
        "a_b-1.2-cp312-cp312-manylinux_2_39_x86_64.whl": "",
        "../../files/a_b-1.3%2Bcpu-cp39-abi3-manylinux_2_28_x86_64.whl": "",
        "a-b-1.4.tar.gz": "",
        "a_b-1.5-py3-none-any.whl": 'data-yanked=""',
        "a_b-1.6-py3-none-any.whl": 'data-requires-python="&gt;=3.13"',
        "file:///a_b-1.7-py3-none-any.whl": "",
        "other-1.8-py3-none-any.whl": "",
        "http://[/": "",
    }
    page = "".join(f'<a href="{href}" {more}>x</a>' for href, more in links.items()) + "<a>"
    found = releases_in(files_in(page, "https://index.invalid/simple/a-b/", "a-b"), "a-b", environment())
    assert list(map(str, found)) == [f"1.{minor}" for minor in range(8)]
    assert [(release.version, release.url, release.sha256) for release in found.values() if release] == [
        ("1.0", "https://index.invalid/simple/a-b/a_b-1.0-cp312-cp312-manylinux2014_x86_64.whl", "ab"),
        ("1.3+cpu", "https://index.invalid/files/a_b-1.3%2Bcpu-cp39-abi3-manylinux_2_28_x86_64.whl", ""),
    ]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [("1.2", "2.0", "1.9 1.10"), ("2.0", "1.2", "1.10 1.9"), ("1.9", "2.0rc2", "1.10 2.0rc1"), ("1.9", "1.10", "")],
)
def test_releases_go_from_the_good_version_to_the_bad(before, after, expected):
    versions = map(Version, ["1.10", "2.0rc1", "1.2", "2.1", "1.9", "2.0"])
    assert list(map(str, between(versions, Version(before), Version(after)))) == expected.split()


def blocks(**fields):
    return list(package_blocks(Finding(test="t", verdict="environment", bad="0" * 40, **fields)))


def test_the_report_names_the_fix_once_and_the_other_differences_in_short():
    culprits = [CulpritPackage("pip:numpy", "2.3; id", "2.5", "2.4"), CulpritPackage("pip:plugin", None, "1")]
    others = [PackageChange(f"rpm:lib{number}", "1", "2") for number in range(30)]
    _, named, commands, rest = blocks(culprit_packages=culprits, packages=[PackageChange("pip:numpy", "", ""), *others])
    assert named.splitlines()[0] == "- ` pip:numpy: 2.3; id -> 2.5 `, whose first bad release is ` 2.4 `"
    assert [shlex.split(line) for line in commands.splitlines() if line.startswith("pip")] == [
        ["pip", "uninstall", "--yes", "plugin"],
        ["pip", "install", "--no-deps", "numpy==2.3; id"],
    ]
    assert "numpy" not in rest and "and 20 more" in rest


def test_the_report_offers_no_command_that_would_not_help():
    assert "pip install" not in "".join(blocks(culprit_packages=[CulpritPackage("pip:triton", "3", "3")]))
    cuda = PackageChange("rpm:cuda", "12", "13")
    (remains,) = blocks(remaining=[cuda], packages=[cuda])
    assert "rpm:cuda: 12 -> 13" in remains
    assert blocks() == []
