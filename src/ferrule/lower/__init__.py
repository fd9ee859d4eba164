"""From a graph to a list of steps on buffers: layouts, fusion and the memory plan. Nothing here knows a device.

Read `views`, `formula`, `steps` and `lowering` in that order. The other modules are rules that devices share.
"""
