#include <ATen/native/Kernel.h>

AT_KERNEL relu_kernel(const double* self, index_t size, double* out) {
  for (index_t i = 0; i < size; i++) {
    out[i] = self[i] > 0.0 ? self[i] : 0.0;
  }
}
