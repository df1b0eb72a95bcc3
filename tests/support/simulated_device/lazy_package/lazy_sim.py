"""What a vendor would ship for the device's lazy mode. The folder beside this file registers it."""

import ctypes
import os

from transpiler.devices import CustomDevice


class LazySim(CustomDevice):
    def __init__(self, name):
        super().__init__(name)
        self.driver = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "libsim.so"))

    def after_section(self):
        self.driver.sim_launch()

    def synchronize(self):
        self.driver.sim_wait()
        super().synchronize()
