# Answer PyTorch's checks in advance, so that it compiles each kernel once and not three times.
foreach(language C CXX)
  foreach(check AVX2_1 AVX2_2 AVX2_3 AVX512_1 AVX512_2 AVX512_3)
    set(${language}_HAS_${check} "" CACHE INTERNAL "")
  endforeach()
endforeach()
