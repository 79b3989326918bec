"""--device cuda trains and resumes, and its model gives the same answers on the CPU."""

import json

import numpy as np
import pytest

from cysinga._backends.cuda.kernels import elementwise
from cysinga._cli import check, main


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


def test_the_check_reports_each_net_and_mode(gpu, emulated, capsys, monkeypatch):
    if emulated:
        monkeypatch.setattr(check, "BATCH", 2)
    assert main(["check"]) == 0
    assert "all 12 checks passed" in capsys.readouterr().out


def test_the_check_notices_a_wrong_kernel(gpu, capsys, monkeypatch, fresh_plans):
    monkeypatch.setattr(check, "NETS", {"lstm": check.NETS["lstm"]})
    monkeypatch.setitem(elementwise.TABLE, "multiply", elementwise.TABLE["add"])
    monkeypatch.setattr(elementwise, "kernel_for", elementwise.kernel_for.__wrapped__)
    assert main(["check"]) == 1
    printed = capsys.readouterr()
    assert (printed.out.count("WRONG"), "4 of the 4 checks failed" in printed.err) == (4, True)
