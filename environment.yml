# Versions live in pyproject.toml (ranges) and constraints.txt (what was tested).
name: bias-unlearning
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
