"""Hipify: CUDA sources get a translated copy, and some Python is rewritten where it stands."""

from pathlib import Path

EXTRA_FILES = ["torch/_inductor/codegen.py"]


def translate(source, target):
    text = source.read_text().replace("cuda", "hip")
    if not target.exists() or target.read_text() != text:
        target.parent.mkdir(exist_ok=True)
        target.write_text(text)


if __name__ == "__main__":
    for path in Path("aten/src/ATen/native/cuda").glob("*.cu"):
        translate(path, Path("aten/src/ATen/native/hip", f"{path.stem}.cpp"))
    for path in map(Path, EXTRA_FILES):
        translate(path, path)
