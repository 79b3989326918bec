// PyTorch's MKL asks this before it takes its quickest kernels, and on AMD's processors hears no.
// With this preloaded, the peer runs as it would on Intel's.
int mkl_serv_intel_cpu_true(void) { return 1; }
