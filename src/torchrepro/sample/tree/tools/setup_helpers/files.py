"""What the steps of the build share."""

from pathlib import Path


def write_if_changed(path, text):
    """So that what includes it is not compiled again."""
    path = Path(path)
    if not path.is_file() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def is_current(output, inputs):
    """By times alone, as ninja decides it."""
    if not all(Path(path).exists() for path in (output, *inputs)):
        return False
    return all(Path(path).stat().st_mtime_ns <= Path(output).stat().st_mtime_ns for path in inputs)
