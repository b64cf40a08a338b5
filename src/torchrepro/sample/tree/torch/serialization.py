"""Write objects to binary streams, and read them back."""

import pickle


def save(value, stream):
    pickle.dump(value, stream)


def load(stream):
    return pickle.load(stream)
