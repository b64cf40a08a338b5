"""Collectives over a list that holds one tensor for each rank."""


def all_reduce(tensors):
    total = tensors[0]
    for tensor in tensors[1:]:
        total = total + tensor
    return [total.detach() for _ in tensors]


def broadcast(tensors, source):
    return [tensors[source].detach() for _ in tensors]
