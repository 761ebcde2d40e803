# From the root of the checkout: micromamba create -f environment.yml (or conda env create)
name: daskboost
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14
  - pip
  # conda-forge lags behind the releases that pyproject.toml requires, so the libraries come from PyPI.
  - pip:
      - -e .[plot,xarray]
