"""Element types. They decide how values read back; storage is always double."""

from collections import namedtuple

dtype = namedtuple("dtype", ["name", "python_type"])

float16 = dtype("float16", float)
bfloat16 = dtype("bfloat16", float)
float32 = dtype("float32", float)
float64 = dtype("float64", float)
int32 = dtype("int32", int)
int64 = dtype("int64", int)
