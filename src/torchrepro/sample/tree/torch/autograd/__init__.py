"""Reverse-mode differentiation."""


def _inputs_first(tensor, order):
    if tensor not in order:
        for source, _ in tensor.edges:
            _inputs_first(source, order)
        order.append(tensor)
    return order


def backward(root, seed):
    if not root.requires_grad:
        raise RuntimeError("the tensor does not require a gradient")
    pending = {root: seed}
    for tensor in reversed(_inputs_first(root, [])):
        grad = pending.pop(tensor)
        for source, derivative in tensor.edges:
            share = derivative(grad)
            pending[source] = pending[source] + share if source in pending else share
        if not tensor.edges:
            tensor.grad = grad if tensor.grad is None else tensor.grad + grad
