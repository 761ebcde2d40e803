"""What all layers rest on: compiling kernels, threads, memory, random numbers and files."""
