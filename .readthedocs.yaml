version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.12"
  jobs:
    install:
      # The default build of torch brings several GB of CUDA libraries.
      - python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - python -m pip install ".[docs]"

sphinx:
  configuration: docs/conf.py
  fail_on_warning: true
