#pragma once

#define SHIM_FUNCTION extern "C" int
#define SHIM_VERSION 1
