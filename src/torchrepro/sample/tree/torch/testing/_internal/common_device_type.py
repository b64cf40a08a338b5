"""Turn a class of device-generic tests into one class for each device."""

import functools
import os

import torch


def _device_types():
    only_for = os.environ.get("PYTORCH_TESTING_DEVICE_ONLY_FOR")
    except_for = os.environ.get("PYTORCH_TESTING_DEVICE_EXCEPT_FOR", "").split(",")
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return [name for name in present if name not in except_for and (not only_for or name in only_for.split(","))]


def _bind(test, device):
    @functools.wraps(test)
    def bound(self):
        test(self, device)

    return bound


def instantiate_device_type_tests(generic, scope):
    del scope[generic.__name__]
    tests = {name: member for name, member in vars(generic).items() if name.startswith("test")}
    for name in tests:
        delattr(generic, name)
    for device in _device_types():
        members = {f"{name}_{device}": _bind(test, device) for name, test in tests.items()}
        name = generic.__name__ + device.upper()
        scope[name] = type(name, (generic,), {**members, "device_type": device, "__module__": generic.__module__})
