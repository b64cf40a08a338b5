# Each operator, and the kernel that torch._C calls for it.

- func: add(Tensor self, Tensor other) -> Tensor
  dispatch:
    CPU: add_kernel

- func: mul(Tensor self, Tensor other) -> Tensor
  dispatch:
    CPU: mul_kernel

- func: mm(Tensor self, Tensor other) -> Tensor
  dispatch:
    CPU: mm_kernel

- func: neg(Tensor self) -> Tensor
  dispatch:
    CPU: neg_kernel

- func: relu(Tensor self) -> Tensor
  dispatch:
    CPU: relu_kernel

- func: softmax(Tensor self) -> Tensor
  dispatch:
    CPU: softmax_kernel

- func: sum(Tensor self) -> Tensor
  dispatch:
    CPU: sum_kernel
