"""From a graph to a list of steps on buffers: layouts, fusion and the memory plan. Nothing here knows a device."""
