"""Runs Triton in separate processes, because it reads TRITON_INTERPRET only once, on import."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from yafsdp import kernels


def _start(interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    torch.set_num_threads(1)


def _call(interpret, function, args):
    torch.manual_seed(0)
    with kernels.interpreted() if interpret else contextlib.nullcontext():
        return function(*args)


class Worker:
    def __init__(self, interpret):
        self._interpret = interpret
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _start, (interpret,))

    def submit(self, function, *args):
        return self._pool.submit(_call, self._interpret, function, args)

    def close(self):
        self._pool.shutdown(cancel_futures=True)
