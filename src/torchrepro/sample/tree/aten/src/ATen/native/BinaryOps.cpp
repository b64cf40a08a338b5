#include <ATen/native/Kernel.h>

AT_KERNEL add_kernel(const double* self, const double* other, index_t size, double* out) {
  for (index_t i = 0; i < size; i++) {
    out[i] = self[i] + other[i];
  }
}

AT_KERNEL mul_kernel(const double* self, const double* other, index_t size, double* out) {
  for (index_t i = 0; i < size; i++) {
    out[i] = self[i] * other[i];
  }
}
