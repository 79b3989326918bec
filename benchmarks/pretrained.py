"""Time published models against transformers, ONNX Runtime and llama.cpp.

Usage:
    pretrained.py fine-tune FILE.csv   an epoch of MiniLM on its first column, by its last
    pretrained.py generate             SmolLM2-135M, and its Q8_0 if llama-bench is on the PATH
    pretrained.py perplexity FILE.txt  SmolLM2-135M in float32 and in int8
    pretrained.py int8                 MiniLM and ResNet-50 in int8
"""

import csv
import json
import multiprocessing
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from contest import medians

import cysinga as cs
from cysinga import data, loss, opt, zoo

ENCODER, WRITER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE, NEW_TOKENS = 32, 128


def our_epoch(texts: list[str], labels: Any) -> float:
    net = zoo.pretrained(ENCODER, int(labels.max()) + 1)
    net.compile(opt.AdamW(lr=1e-4), loss.SoftmaxCrossEntropy())
    start = time.perf_counter()
    net.fit(texts, labels, batch_size=BATCH_SIZE, verbose=False)
    return time.perf_counter() - start


def their_epoch(texts: list[str], labels: Any, *, is_grouped: bool) -> float:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    net, head = AutoModel.from_pretrained(ENCODER).train(), torch.nn.Linear(384, labels.max() + 1)
    adam = torch.optim.AdamW([*net.parameters(), *head.parameters()], 1e-4, fused=True)
    random, start = np.random.default_rng(0), time.perf_counter()
    order = random.permutation(len(texts))
    if is_grouped:  # wholly sorted, which leaves the least padding
        order = np.argsort(list(map(len, tokenizer(texts).input_ids)), kind="stable")
    for first in random.permutation(range(0, len(texts), BATCH_SIZE)):
        rows = order[first : first + BATCH_SIZE]
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        mask = batch.attention_mask[..., None]
        scores = head((net(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
        adam.zero_grad()
        torch.nn.functional.cross_entropy(scores, torch.tensor(labels[rows])).backward()
        adam.step()
    return time.perf_counter() - start


def epoch_and_peak(name: str, path: str) -> tuple[float, float]:
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    texts, labels = (
        [it[0] for it in rows],
        np.unique([it[-1] for it in rows], return_inverse=True)[1],
    )
    if name == "cysinga":
        seconds = our_epoch(texts, labels)
    else:
        seconds = their_epoch(texts, labels, is_grouped="grouped" in name)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fine_tune(path: str) -> None:
    for name in ("cysinga", "PyTorch, grouped by length", "PyTorch, padded"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak = process.submit(epoch_and_peak, name, path).result()
        print(f"{name:28}{seconds:7.1f} s{peak:7.0f} MB", flush=True)


def llama_cpp(net: Any) -> float:
    """Tokens a second, of the same matrices in Q8_0. The benchmark needs no vocabulary."""
    import gguf

    config, names = net.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
    with tempfile.TemporaryDirectory() as folder:
        file = gguf.GGUFWriter(path := f"{folder}/model.gguf", "llama")
        file.add_tokenizer_model("none")
        file.add_vocab_size(config.vocab_size)
        file.add_context_length(config.max_position_embeddings)
        file.add_embedding_length(config.hidden_size)
        file.add_block_count(config.num_hidden_layers)
        file.add_feed_forward_length(config.intermediate_size)
        file.add_head_count(config.num_attention_heads)
        file.add_head_count_kv(config.num_key_value_heads)
        file.add_layer_norm_rms_eps(config.rms_norm_eps)
        for name, weight in net.named_parameters():
            kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
            values = gguf.quants.quantize(weight.detach().numpy(), kind)
            file.add_tensor(names.get_name(name, (".weight",)), values, raw_dtype=kind)
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()
        file.close()
        options = ["-p", "0", "-n", str(NEW_TOKENS), "-t", str(cs.get_num_threads()), "-o", "json"]
        report = subprocess.run(
            ["llama-bench", "-m", path, *options], stdout=subprocess.PIPE, check=True
        )
    return float(json.loads(report.stdout)[0]["avg_ts"])


def generate() -> None:
    import torch
    from transformers import AutoModelForCausalLM

    ours, theirs = (
        zoo.pretrained(WRITER),
        AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32),
    )
    ours.stop_ids, prompt = (), "Once upon a time"
    small, ids = cs.quantize(ours), torch.tensor([ours.preprocessing.encode(prompt).tolist()])
    counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    calls = {
        "transformers, float32": lambda: theirs.generate(ids, attention_mask=ids * 0 + 1, **counts),
        "cysinga, float32": lambda: ours.generate(prompt, NEW_TOKENS),
        "cysinga, int8": lambda: small.generate(prompt, NEW_TOKENS),
    }
    for name, seconds in medians(calls, rounds=1).items():
        print(f"{name:28}{NEW_TOKENS / seconds:7.1f} tokens a second")
    if shutil.which("llama-bench"):
        print(f"{'llama.cpp, Q8_0':28}{llama_cpp(theirs):7.1f} tokens a second")


def perplexity(path: str) -> None:
    net = zoo.pretrained(WRITER).compile(None, loss.SoftmaxCrossEntropy())
    x, y = data.load_text(path, 256, preprocessing=net.preprocessing).train
    for name, model in (("float32", net), ("int8", cs.quantize(net))):
        print(f"{name:10}{np.exp(model.evaluate(x[:32], y[:32], batch_size=2)['loss']):.3f}")


def int8() -> None:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic

    options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.intra_op_num_threads = cs.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        source, path = (
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            Path(folder, "int8.onnx"),
        )
        (whole := Path(folder, "float32.onnx")).write_bytes(Path(source).read_bytes())
        quantize_dynamic(whole, path)
        session = onnxruntime.InferenceSession(path, options)

    def compare(title: str, net: Any, x: Any, **peers: Any) -> None:
        small = cs.quantize(net)
        times = medians(
            {"float32": lambda: net.predict(x), "int8": lambda: small.predict(x), **peers}
        )
        print(
            f"{title:20}",
            *(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items()),
            sep="   ",
        )

    encoder = zoo.pretrained(ENCODER)
    for shape in ((1, 16), (1, 128), (32, 64)):
        ids = random.integers(1000, 20_000, shape)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        compare(
            f"MiniLM {shape}",
            encoder,
            ids,
            onnxruntime_int8=lambda it=inputs: session.run(None, it),
        )
    images = random.integers(0, 256, (4, 3, 224, 224), np.uint8)
    compare("ResNet-50 (4, 224)", zoo.pretrained("timm/resnet50.a1_in1k"), images)


if __name__ == "__main__":
    commands: dict[str, Any] = {
        it.__name__.replace("_", "-"): it for it in (fine_tune, generate, perplexity, int8)
    }
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
