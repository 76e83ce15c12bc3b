"""A pytest plugin that moves each backward to another thread, as an accelerator does.

    python -m pytest -p tests.device_thread tests/capture

Autograd keeps a thread for each device. A backward that is started on that thread stays there,
also for its CPU nodes. So each one is started from the backward of a tensor on a made-up device.
"""

import queue
import threading

import torch
from torch.utils import backend_registration, checkpoint


class Errand(torch.autograd.Function):
    """Its backward runs whatever waits in the queue that it was given."""

    @staticmethod
    def forward(ctx, _anchor, waiting):
        ctx.waiting = waiting
        return scalar_on_the_device()

    @staticmethod
    def backward(ctx, _gradient):
        ctx.waiting.get_nowait()()
        return None, None


def scalar_on_the_device():
    return torch._C._acc.create_empty_tensor((), torch.float32)


class EngineOnDeviceThread:
    def __init__(self, engine):
        self._engine = engine
        self._waiting = queue.SimpleQueue()
        self._errand = Errand.apply(torch.zeros((), requires_grad=True), self._waiting)
        self._seed = scalar_on_the_device()
        self._turn = threading.Lock()
        self._device_thread = None

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        if threading.get_ident() == self._device_thread:
            return self._engine.run_backward(*args, **kwargs)
        gradients = []

        def run():
            self._device_thread = threading.get_ident()
            gradients.append(self._engine.run_backward(*args, **kwargs))

        with self._turn:
            self._waiting.put(run)
            self._engine.run_backward((self._errand,), (self._seed,), True, False, (), True, True)
        return gradients.pop()


def pytest_configure():
    backend_registration._setup_privateuseone_for_python_backend("elsewhere")
    checkpoint.DefaultDeviceType.set_device_type("cpu")
    variable = torch.autograd.Variable
    variable._execution_engine = EngineOnDeviceThread(variable._execution_engine)


def pytest_sessionstart():
    threads = []
    weight = torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    weight.exp().backward()
    assert threads != [threading.get_ident()], "backward has stayed on the main thread"
