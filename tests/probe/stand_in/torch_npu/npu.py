from torch import _device

globals().update(_device.module_fields("npu"))


class NPUGraph(_device.Graph):
    pass


def get_device_name(_index):
    return "Ascend910B3"
