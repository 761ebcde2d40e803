# From the root of the checkout: micromamba create -f environment.yml (or conda env create)
name: daskboost
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14
  - cloudpickle>=3.1.2
  - dask-core>=2027.1,<2027.2
  - distributed>=2027.1,<2027.2
  - filelock>=4.7
  - fsspec>=2026.9
  - llvmlite>=0.50
  - matplotlib-base
  - narwhals>=2.31
  - numba>=0.68.1,<0.70
  - numpy>=2.5
  - orjson>=3.13
  - pandas>=3.1
  - psutil>=7.2
  - pyarrow>=27
  - pybase64>=1.6
  - scikit-learn>=1.10
  - scipy>=1.18
  - threadpoolctl>=3.8
  - tqdm>=4.70
  - xarray
  - zarr>=3.5
  - pip
  - pip:
      - -e .
