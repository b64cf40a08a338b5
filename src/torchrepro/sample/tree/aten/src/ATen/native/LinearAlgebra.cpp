#include <ATen/native/Kernel.h>

AT_KERNEL mm_kernel(const double* self, const double* other, index_t rows, index_t inner, index_t cols, double* out) {
  for (index_t row = 0; row < rows; row++) {
    for (index_t col = 0; col < cols; col++) {
      double total = 0.0;
      for (index_t k = 0; k < inner; k++) {
        total += self[row * inner + k] * other[k * cols + col];
      }
      out[row * cols + col] = total;
    }
  }
}
