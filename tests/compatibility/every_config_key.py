"""Run by a release's Python: print config files that give each key of its schemas a value that it accepts."""

import json
from contextlib import suppress

from msgspec import inspect

try:
    from torchrepro.config.schema import Platform, PlatformFile, Suite
    from torchrepro.config.services import Services
    from torchrepro.investigate.known_failures import KnownFailure
    from torchrepro.util.yamlfile import _scalar
except ImportError:  # The first release.
    from torchrepro.core.schema import Platform, PlatformFile, Suite
    from torchrepro.core.services import Services
    from torchrepro.core.yamlfile import _scalar
    from torchrepro.investigate.known import KnownFailure

VALUES = [
    "every",
    "1",
    "1g",
    "every:{sha}",
    "{sha}",
    "a" * 40,
    "http://127.0.0.1:9/a",
    "127.0.0.1:9/a",
    "test/a.py",
    "2099-01-01",
]


def example(schema):
    match schema:
        case inspect.Metadata(type=inspect.VarTupleType() as inner) | inspect.UnionType(types=[inner, _]):
            return example(inner)
        case inspect.StructType():
            return {field.encode_name: example(field.type) for field in schema.fields}
        case inspect.DictType():
            return {example(schema.key_type): example(schema.value_type)}
        case inspect.VarTupleType():
            return [example(schema.item_type)]
    for value in [*VALUES, "false", *getattr(getattr(schema, "type", schema), "values", ())]:
        with suppress(ValueError):
            _scalar(value, schema)
            return value
    raise SystemExit(f"No value fits {schema}")


platform, file, suite, services, known = (
    example(inspect.type_info(schema)) for schema in (Platform, PlatformFile, Suite, Services, KnownFailure)
)
files = {
    "platforms/every.yml": platform | {"extends": "sample", "matrix": {axis: {axis: {}} for axis in file["matrix"]}},
    "suites/every.yml": suite | {"extends": "sample"},
    "services.yml": services,
    "known_failures.yml": {"sample": [known]},
}
print(json.dumps(files))
