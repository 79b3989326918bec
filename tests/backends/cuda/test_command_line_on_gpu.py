"""--device cuda trains and resumes, and its model gives the same answers on the CPU."""

import json

import numpy as np
import pytest

from cysinga._cli import main


def test_a_run_on_the_gpu(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(40, 4))
    np.savez("set.npz", x=x, y=x @ [1, 2, 3, 4])
    assert main(["train", "--data=set.npz", "--epochs=2", "--device=cuda:0", "--out=run"]) == 0
    assert main(["train", "--out=run", "--resume"]) == 0
    assert capsys.readouterr().out.count("on cuda:0") == 2
    results = []
    for name in ("cuda", "cpu"):
        assert main(["evaluate", "run", "--json", "--device", name]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == pytest.approx(results[1], rel=1e-3)
