# From the root of the checkout: micromamba create -f environment.yml (or conda env create)
name: daskboost
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cloudpickle
  - dask-core>=2026.1
  - distributed>=2026.1
  - fsspec
  - llvmlite
  - matplotlib-base
  - narwhals>=2
  - numba>=0.63,<0.70
  - numpy>=2
  - orjson
  - pandas>=2.2
  - psutil
  - pyarrow
  - pybase64
  - scikit-learn>=1.7
  - scipy
  - threadpoolctl
  - tqdm
  - zarr>=3.1
  - pip
  - pip:
      - -e .
