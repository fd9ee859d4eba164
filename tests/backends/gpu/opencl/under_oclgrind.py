"""What test_checked.py runs on the simulator. With "no-barriers" it breaks the kernels, to show that this is seen."""

import sys

from support.op_rows.building import ROWS
from support.opencl import assert_agrees, every_template, row_faults, sample

from ferrule.backends.gpu.opencl.discovery import describe_devices
from ferrule.backends.gpu.opencl.printer import OpenClBuilder

assert "Oclgrind" in describe_devices()["opencl:0"]
if "no-barriers" in sys.argv:
    OpenClBuilder.barrier = lambda self: None
    assert_agrees(*every_template())
    sys.exit()
assert_agrees(*every_template())
for rows in ROWS.values():
    assert row_faults(sample([row for row in rows if all(array.size < 2000 for array in row.arrays)], 8)) == []
