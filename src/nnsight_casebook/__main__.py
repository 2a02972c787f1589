"""``python -m nnsight_casebook``."""

from .cli import main

if __name__ == "__main__":
    main()
