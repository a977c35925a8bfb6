"""Looks for the device as early as a user's code can."""

import ctypes

import pytest


def count_devices():
    count = ctypes.c_int()
    ctypes.CDLL("libibverbs.so.1").ibv_get_device_list(ctypes.byref(count))
    return count.value


DEVICES_AT_IMPORT = count_devices()


@pytest.fixture
def devices_at_import():
    return DEVICES_AT_IMPORT
