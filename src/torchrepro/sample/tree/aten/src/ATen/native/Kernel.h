#pragma once

#include <ATen/Config.h>

// ctypes finds kernels by name. Each takes its inputs, then its sizes, then the output buffer.
#define AT_KERNEL extern "C" void

using index_t = AT_INDEX_TYPE;
