"""The kernels that predict and explain, and the choice between them."""
