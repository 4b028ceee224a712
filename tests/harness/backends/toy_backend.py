"""A third back end, which exists only here. It borrows the OpenCL device to run its kernels."""

from msgspec import structs

from gpubench.harness.backends import opencl


def find():
    return [(structs.replace(info, backend="toy", l2_bytes=0), open_it) for info, open_it in opencl.find()]
