"""The CUDA back end, which is the only importer of CuPy. `device.create_cuda_gpu` loads it."""
