"""What every rank checks on a GPU: a real one if each rank has its own, or else the emulator."""

import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ranks import run_checks

import cysinga as cs
from cysinga import device, distributed, layer, loss, opt, tensor
from cysinga._distributed import all_reduce, buckets

if IS_EMULATED := "EMULATED" in os.environ:
    import emulator

    emulator.install()
warnings.filterwarnings("ignore", "fit: each rank trains")
buckets.LEAST_BYTES = 64
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(25, 6)).astype("f4"), RNG.integers(0, 3, 25)


def compare(gpu, tolerance=2e-5, **options):
    """Four steps of one shape, so that the later ones are CUDA graphs, and one of a sample."""
    states = []
    for where, wrap in ((device.get_default_device(), None), (gpu, opt.DistOpt)):
        cs.seed(0)
        net = cs.FeedForwardNet([layer.Linear(8), layer.BatchNorm1d(), layer.Linear(3)])
        net.build((1, 6)).to_device(where)
        sgd = opt.SGD(lr=0.02, momentum=0.9)
        net.compile(wrap(sgd, **options) if wrap else sgd, loss.SoftmaxCrossEntropy())
        net.fit(X, Y, batch_size=6, shuffle=False, verbose=False)
        states.append(net.state_dict())
    for name, expected in states[0].items():
        assert_allclose(tensor.to_numpy(states[1][name]), expected, atol=tolerance, err_msg=name)


def check_nccl():
    gpu = device.create_cuda_gpu()
    assert gpu is device.create_cuda_gpu(distributed.rank())
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.filterwarnings("ignore", "fit: each rank trains")
        compare(gpu)
        compare(gpu, 1e-3, float16=True)
        compare(gpu, top_k=1)
    if IS_EMULATED:
        assert emulator.GPU.counts["sums"]
        assert emulator.GPU.counts["graphs"]


def check_going_through_the_host():
    from cysinga._backends.cuda import collectives

    def expect(reason, gpu):
        all_reduce._nccl_communicator.cache_clear()
        with warnings.catch_warnings(record=True) as given:
            compare(gpu)
        assert any(reason in str(each.message) for each in given) == (distributed.rank() == 0)

    expect("does not let ranks share", device.create_cuda_gpu(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "_import_nccl", lambda: None)
        expect("NCCL is missing", device.create_cuda_gpu())


if __name__ == "__main__":
    run_checks(globals())
