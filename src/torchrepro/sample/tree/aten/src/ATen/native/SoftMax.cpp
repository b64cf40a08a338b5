#include <ATen/native/Kernel.h>

AT_KERNEL softmax_kernel(const double* self, index_t size, double* out) {
  double largest = self[0];
  for (index_t i = 1; i < size; i++) {
    largest = self[i] > largest ? self[i] : largest;
  }
  double total = 0.0;
  for (index_t i = 0; i < size; i++) {
    out[i] = __builtin_exp(self[i] - largest);
    total += out[i];
  }
  for (index_t i = 0; i < size; i++) {
    out[i] /= total;
  }
}
