from torch import _device

globals().update(_device.module_fields("cuda"))


class CUDAGraph(_device.Graph):
    pass
