# Answer PyTorch's checks in advance, so that it compiles each kernel once and not three times.
foreach(language C CXX)
  foreach(check AVX2_1 AVX2_2 AVX2_3 AVX512_1 AVX512_2 AVX512_3)
    set(${language}_HAS_${check} "" CACHE INTERNAL "")
  endforeach()
endforeach()

# PyTorch would find GCC's runtime. With both loaded, every thread does all of a parallel loop, and sums come out doubled.
file(GLOB libomp /usr/lib/llvm-*/lib/libomp.so)
set(OpenMP_libomp_LIBRARY "${libomp}" CACHE FILEPATH "")
