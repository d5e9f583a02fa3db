"""The Triton kernels. Each reads the count of rows from the GPU's memory, and leaves the padding rows alone.

A row's bits depend on that row alone. Arguments marked `tl.tensor` are pointers, or numbers that are not compiled in.
"""
