"""Mooncake, UCX and vllm-router listen on every interface, so their tests need a namespace."""

import os
import socket

import pytest

VARIABLE = "SPLITSERVE_TEST_ISOLATED"
ISOLATED = [pytest.mark.heavy, pytest.mark.isolated]


def is_isolated():
    return VARIABLE in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]
