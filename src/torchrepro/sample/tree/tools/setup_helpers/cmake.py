"""Configure, with CMake's habits: options keep their first value, and sources are listed only now."""

import json
from pathlib import Path

from tools.setup_helpers.files import is_current, write_if_changed

CACHE = Path("build/CMakeCache.txt")
OPTIONS = {"INDEX_TYPE": "long long"}
TEMPLATE = Path("aten/src/ATen/Config.h.in")


def configure():
    """Return the sources to compile."""
    if not is_current(CACHE, [__file__, TEMPLATE]):
        print("-- Configuring", flush=True)
        options = OPTIONS | (json.loads(CACHE.read_text())["options"] if CACHE.exists() else {})
        header = TEMPLATE.read_text()
        for name, value in options.items():
            header = header.replace(f"@{name}@", value)
        write_if_changed("aten/src/ATen/Config.h", header)
        sources = sorted(path.as_posix() for path in Path("aten/src/ATen/native").rglob("*.cpp"))
        CACHE.parent.mkdir(exist_ok=True)
        CACHE.write_text(json.dumps({"options": options, "sources": sources}))
    return json.loads(CACHE.read_text())["sources"]
