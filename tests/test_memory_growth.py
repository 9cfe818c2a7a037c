"""Batches of ever new lengths must not make a long run's memory grow."""

import os
import subprocess
import sys

import pytest
import torch

PRODUCTS = """
import nbutils, psutil, torch
from nbutils.model import products

def multiply(lengths):
    with torch.no_grad():
        for length in lengths:
            products.linear(torch.ones(length, 256), weight)
    return psutil.heap_info().heap_used

weight = torch.ones(512, 256)
early = multiply(range(100, 250))
print((multiply(range(250, 550)) - early) / 1e6)
"""


def growth_in_megabytes(**changed):
    # This process has imported the package, and so has its settings.
    others = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    command = [sys.executable, "-c", PRODUCTS]
    return float(subprocess.check_output(command, env=others | changed))


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="oneDNN is used with AVX-512")
def test_new_shapes_of_product_take_no_more_memory():
    usual = growth_in_megabytes(ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024", LRU_CACHE_CAPACITY="1024")
    assert growth_in_megabytes() < usual / 5
