"""Irregular ops on the CPU. Each module has scripts, and the graph or the lowering rule that calls them."""
