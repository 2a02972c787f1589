"""One module for each ``attrs["analysis"]``, with ``finding``, ``frame`` and ``plot``."""
