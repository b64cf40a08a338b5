"""Short hashes that name things by their content."""

import hashlib

import msgspec


def digest_of(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]
