"""Models beside other Python threads, forks, and libraries that have thread pools of their own."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import run_python

import cysinga as cs
from cysinga import layer, loss, opt, tensor

NETS = [
    ((3, 12, 12), lambda: [layer.Conv2d(16, 3), layer.BatchNorm2d(), layer.ReLU()]),
    ((3, 12, 12), lambda: [layer.Conv2d(8, 5, stride=2), layer.MaxPool2d(2)]),
    ((200,), lambda: [layer.Linear(300), layer.LayerNorm(), layer.GELU()]),
    ((9, 16), lambda: [layer.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)]),
]


def problem(shape, body, use_graph):
    cs.seed(1)
    random = np.random.default_rng(2)
    x, y = random.standard_normal((96, *shape), np.float32), random.integers(4, size=96)
    net = cs.FeedForwardNet([*body(), layer.Flatten(), layer.Linear(4)]).build(x.shape)
    net.compile(opt.Adam(), loss.SoftmaxCrossEntropy())
    net.use_graph = use_graph
    return net, x, y


def train_and_predict(problem):
    net, x, y = problem
    net.fit(x, y, epochs=4, batch_size=32, shuffle=False, validation=(x, y), verbose=False)
    return net.predict(x)


def test_threads_that_train_at_once_get_what_each_would_alone():
    cs.set_num_threads(3)
    recipes = [(*net, use_graph) for net in NETS for use_graph in (True, False)]
    alone = [train_and_predict(problem(*recipe)) for recipe in recipes]
    problems = [problem(*recipe) for recipe in recipes]
    with ThreadPoolExecutor(len(problems)) as threads:
        for together, expected in zip(threads.map(train_and_predict, problems), alone, strict=True):
            np.testing.assert_array_equal(together, expected)


def test_predicting_does_not_disturb_a_thread_that_trains_the_same_model():
    expected = train_and_predict(problem(*NETS[0], True))
    net, x, _ = shared = problem(*NETS[0], True)
    with ThreadPoolExecutor(1) as threads:
        training = threads.submit(train_and_predict, shared)
        while not training.done():
            assert np.isfinite(net.predict(x[:5])).all()
    np.testing.assert_array_equal(training.result(), expected)


def test_threads_never_draw_the_same_numbers():
    with ThreadPoolExecutor(4) as threads:
        draws = threads.map(lambda _: tensor.rand(50_000, "float64")[0].item(), range(200))
        assert len(set(draws)) == 200


@pytest.mark.parametrize("use_graph", [True, False])
@pytest.mark.posix
def test_a_child_can_use_the_model_that_another_thread_was_predicting_with(use_graph):
    code = f"""
        import os, signal, threading
        import numpy as np
        import cysinga as cs

        cs.set_num_threads(2)
        x = np.random.default_rng(0).standard_normal((64, 3, 16, 16), np.float32)
        net = cs.zoo.convnet().build(x.shape)
        net.use_graph = {use_graph}
        expected, done = net.predict(x), threading.Event()

        def keep_busy():
            while not done.is_set():
                net.predict(x)

        threading.Thread(target=keep_busy).start()
        for _ in range(8):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                os._exit(not np.allclose(net.predict(x), expected, atol=1e-5))
            print(os.waitpid(child, 0)[1], flush=True)
        done.set()
    """
    assert run_python(code).stdout.split() == ["0"] * 8


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_worker_processes_train_a_model_that_is_sent_to_them(method):
    code = f"""
        import multiprocessing
        import cysinga as cs

        cs.set_num_threads(2)
        digits = cs.data.load_digits()
        net = cs.zoo.convnet()
        net.compile(cs.opt.SGD(lr=0.01, momentum=0.9), cs.loss.SoftmaxCrossEntropy())
        (first,) = net.fit(*digits.train, verbose=False)
        with multiprocessing.get_context({method!r}).Pool(1) as workers:
            (second,) = workers.apply(net.fit, digits.train, dict(verbose=False))
        print(second["loss"] < first["loss"] / 2)
    """
    result = run_python(code)
    assert result.stdout.split() == ["True"], result.stderr


USES = {
    "cysinga": """
        import cysinga as cs
        cs.set_num_threads(2)
        for dtype in ("float32", "float64"):
            ours = cs.tensor.from_numpy(a.astype(dtype))
            assert np.allclose(ours @ ours.T, product, atol=1e-3)
        cs.functional.conv2d(cs.tensor.randn((4, 8, 16, 16)), cs.tensor.randn((8, 8, 3, 3)))
    """,
    "torch": """
        import torch
        torch.set_num_threads(2)
        assert np.allclose(torch.from_numpy(a) @ torch.from_numpy(a).T, product)
    """,
    "sklearn": """
        from sklearn.cluster import KMeans
        from sklearn.linear_model import Ridge
        assert len(set(KMeans(3, n_init=1).fit_predict(a))) == 3
        assert Ridge(1e-6).fit(a, a[:, 0]).score(a, a[:, 0]) > 0.999
    """,
}


@pytest.mark.parametrize("other", ["torch", "sklearn"])
@pytest.mark.parametrize("ours_first", [True, False])
def test_other_libraries_work_whichever_is_imported_first(other, ours_first):
    if importlib.util.find_spec(other) is None:
        pytest.skip(f"{other} is not installed")
    first, second = ("cysinga", other) if ours_first else (other, "cysinga")
    code = f"""
        import {first}, {second}
        import numpy as np
        a = np.random.default_rng(0).standard_normal((400, 300))
        product = a @ a.T
        {USES[first]}{USES[second]}{USES[first]}
        assert np.float32(1e-40) * np.float32(0.5) > 0, "denormal numbers were left off"
    """
    result = run_python(code)
    assert (result.returncode, result.stderr) == (0, "")
