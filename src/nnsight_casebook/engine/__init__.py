"""What runs beside the model: plain code over torch, NumPy and nnsight, that returns tensors.

It is shipped by source to NDIF's sandbox, which has no SciPy or xarray and can't rebuild a bare
``super()``, a decorator from ``contextlib`` or ``functools``, or an import inside a function. Nor may it
call a dataclass's generated methods (construct, compare or hash one): those travel as one Python's bytecode.
"""
