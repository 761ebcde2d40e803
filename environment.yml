# From the root of the checkout: micromamba create -f environment.yml (or conda env create)
name: daskboost
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cloudpickle>=3.0
  - dask-core>=2026.1.1,<2026.12
  - distributed>=2026.1.1,<2026.12
  - fsspec>=2025.5.1
  - llvmlite>=0.48
  - matplotlib-base
  - narwhals>=2
  - numba>=0.66,<0.70
  - numpy>=2
  - orjson>=3.9.15
  - pandas>=2.2.2
  - psutil>=5.9.4
  - pyarrow>=17
  - pybase64>=1.3
  - scikit-learn>=1.7
  - scipy>=1.13
  - threadpoolctl>=3.1
  - tqdm>=4.66
  - xarray
  - zarr>=3.1
  - pip
  - pip:
      - -e .
