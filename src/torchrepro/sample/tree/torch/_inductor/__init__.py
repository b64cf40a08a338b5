"""A compiler whose only optimisation is to remember the shapes that it has seen."""


class CompiledFunction:
    def __init__(self, function):
        self.function = function
        self.graphs = set()

    def __call__(self, *inputs):
        self.graphs.add(tuple(tensor.shape for tensor in inputs))
        return self.function(*inputs)


def compile(function):
    return CompiledFunction(function)
