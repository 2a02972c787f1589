"""One module for each analysis, named as in ``attrs["analysis"]``, with ``finding``, ``frame`` and ``plot``."""
