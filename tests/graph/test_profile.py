import json

import pytest

import cysinga as cs
from cysinga import graph, layer, loss, opt, tensor


@pytest.fixture(params=[False, True], ids=["eager", "replayed"])
def profile(request):
    graph.set_enabled(request.param)
    net = cs.FeedForwardNet(
        [layer.Conv2d(3, 8, 3), layer.ReLU(), layer.Flatten(), layer.Linear(128, 5)]
    )
    net.compile(opt.SGD(), loss.SoftmaxCrossEntropy())
    x, y = tensor.randn((10, 3, 6, 6)), tensor.randint(0, 5, 10)
    net.train_on_batch(x, y)
    with cs.profile() as result:
        net.train_on_batch(x, y)
    net.train_on_batch(x, y)
    return result


CONVOLUTION, PRODUCT = 2 * 10 * 8 * 4 * 4 * 27, 2 * 10 * 128 * 5


def test_layers_are_charged_for_their_backward(profile):
    rows = {row["name"]: row for row in profile.rows()}
    assert {"SoftmaxCrossEntropy", "SGD"} < rows.keys()
    assert (rows["0 Conv2d"]["flops"], rows["3 Linear"]["flops"]) == (2 * CONVOLUTION, 3 * PRODUCT)
    for name in ("0 Conv2d", "3 Linear"):
        assert 0 < rows[name]["backward_seconds"] < rows[name]["seconds"]
    assert (rows["SGD"]["calls"], rows["SGD"]["backward_seconds"]) == (4, 0)
    assert rows["SGD"]["bytes_written"] == 4 * (8 * 27 + 8 + 128 * 5 + 5)


def test_operations_add_up_to_the_same(profile):
    rows = profile.rows("operation")
    assert rows == sorted(rows, key=lambda row: -row["seconds"])
    assert {row["name"]: row["flops"] for row in rows}["conv2d_filter_gradient"] == CONVOLUTION
    for key in ("calls", "seconds", "flops", "bytes_written"):
        assert sum(row[key] for row in rows) == pytest.approx(sum(r[key] for r in profile.rows()))


def test_tables(profile):
    for by in ("layer", "operation"):
        heading, *lines, totals = profile.table(by).splitlines()
        assert heading.startswith(by)
        assert len(lines) == len(profile.rows(by))
        assert "MB in tensors" in totals
    assert str(profile) == profile.table()
    assert "0.000 ms in kernels" in str(cs.profile())
    with pytest.raises(ValueError, match="by must be"):
        profile.table("kernel")


def test_the_trace(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == 2 * sum(row["calls"] for row in profile.rows())
    assert all(span["ts"] >= 0 and span["dur"] >= 0 and "tid" in span for span in spans)
    assert "0 Conv2d (backward)" in {span["name"] for span in spans}
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") > 4 * 10 * 128
