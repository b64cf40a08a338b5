"""JUnit XML, with the extra <rerun> elements that PyTorch writes."""

import re
from xml.etree import ElementTree

_ILLEGAL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CHILDREN = {
    "RERUN": ("rerun", {}),
    "FAILED": ("failure", {}),
    "SKIPPED": ("skipped", {"type": "pytest.skip"}),
    "XFAIL": ("skipped", {"type": "pytest.xfail"}),
}


def _escape(text):
    return _ILLEGAL.sub(lambda match: f"#x{ord(match[0]):02X}", text)


def write(path, results, started):
    """`results` maps each item to its attempts."""
    verdicts = [attempts[-1].verdict for attempts in results.values()]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="pytest",
        errors="0",
        failures=str(verdicts.count("FAILED")),
        skipped=str(verdicts.count("SKIPPED") + verdicts.count("XFAIL")),
        tests=str(len(verdicts)),
        time=f"{sum(attempt.seconds for attempts in results.values() for attempt in attempts):.3f}",
        timestamp=started.isoformat(timespec="microseconds"),
    )
    for item, attempts in results.items():
        # Whatever comes before the last class is taken for the file, so a nested class gets one that does not exist.
        *outer, owner = item.classes
        file = "/".join([item.file.removesuffix(".py"), *outer]) + ".py"
        for attempt in attempts:  # As with pytest-rerunfailures 16, each has an element of its own.
            case = ElementTree.SubElement(
                suite, "testcase", classname=owner, name=item.name, time=f"{attempt.seconds:.3f}", file=file
            )
            if attempt.verdict in _CHILDREN:
                tag, attributes = _CHILDREN[attempt.verdict]
                child = ElementTree.SubElement(case, tag, attributes, message=_escape(attempt.message))
                child.text = _escape(attempt.details)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
