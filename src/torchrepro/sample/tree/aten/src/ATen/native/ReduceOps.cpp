#include <ATen/native/Kernel.h>

AT_KERNEL sum_kernel(const double* self, index_t size, double* out) {
  out[0] = 0.0;
  for (index_t i = 0; i < size; i++) {
    out[0] += self[i];
  }
}
