"""Reading BERT and its kin, GPT-2 and the Llama family, in the layouts of transformers."""

import math
from typing import Any

import numpy as np

from cysinga import layer
from cysinga._model import FeedForwardNet
from cysinga._pretrained.checkpoint import Checkpoint, Config, activation, read_json
from cysinga._pretrained.language import LanguageModel
from cysinga._pretrained.text import TextModel, TextTransformer
from cysinga._pretrained.transformer import GatedMLP, SelfAttention, TransformerBlock
from cysinga._utils import validate

_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "last": "lasttoken",
}


def chain(*layers: layer.Layer) -> FeedForwardNet:
    """Without the dropout that would drop nothing."""
    return FeedForwardNet([it for it in layers if not isinstance(it, layer.Dropout) or it.p])


def head_depth(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"config.json: {heads} heads do not divide a width of {width}")
    return width // heads


def bert(saved: Checkpoint) -> TextModel:
    """RoBERTa and XLM-R too, whose positions start after that of the padding."""
    config, is_bert = saved.config, saved.config["model_type"] == "bert"
    saved.enter("bert" if is_bert else "roberta")
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    width, inner = config.count("hidden_size", 768), config.count("intermediate_size", 3072)
    eps, p = config.get("layer_norm_eps", 1e-12), config.get("hidden_dropout_prob", 0.1)
    padding = config.get("pad_token_id", 0 if is_bert else 1)
    rows, first = config.count("max_position_embeddings", 512), 0 if is_bert else padding + 1

    def block(at: str) -> TransformerBlock:
        attention = SelfAttention(
            **{
                it: saved.linear(f"{at}.attention.self.{it}", width, width)
                for it in ("query", "key", "value")
            },
            output=chain(
                saved.linear(f"{at}.attention.output.dense", width, width), layer.Dropout(p)
            ),
            depth=head_depth(width, config.count("num_attention_heads", 12)),
            dropout=config.get("attention_probs_dropout_prob", 0.1),
            is_causal=False,
        )
        mlp = chain(
            saved.linear(f"{at}.intermediate.dense", width, inner),
            activation(config.get("hidden_act", "gelu")),
            saved.linear(f"{at}.output.dense", inner, width),
            layer.Dropout(p),
        )
        return TransformerBlock(
            attention=attention,
            attention_norm=saved.layer_norm(f"{at}.attention.output.LayerNorm", width, eps),
            mlp=mlp,
            mlp_norm=saved.layer_norm(f"{at}.output.LayerNorm", width, eps),
            norm_first=False,
        )

    backbone = TextTransformer(
        tokens=saved.embedding(
            "embeddings.word_embeddings", config.count("vocab_size"), width, padding
        ),
        positions=saved.embedding("embeddings.position_embeddings", rows, width),
        token_types=saved.embedding(
            "embeddings.token_type_embeddings", config.count("type_vocab_size", 2), width
        ),
        embedding=chain(saved.layer_norm("embeddings.LayerNorm", width, eps), layer.Dropout(p)),
        blocks=FeedForwardNet(
            block(f"encoder.layer.{n}") for n in range(config.count("num_hidden_layers", 12))
        ),
        context=rows - first,
        first_position=first,
    )
    head, dropout = None, layer.Dropout(config.get("classifier_dropout", p))
    if _task(saved) == "SequenceClassification" and is_bert:
        hidden = saved.linear("pooler.dense", width, width), layer.Tanh()
        head = chain(*hidden, dropout, classifier(saved, "/classifier", width))
    elif _task(saved) == "SequenceClassification":
        hidden = saved.linear("/classifier.dense", width, width), layer.Tanh()
        last = layer.Dropout(dropout.p), classifier(saved, "/classifier.out_proj", width)
        head = chain(dropout, *hidden, *last)
    saved.ignore(r"^(cls|lm_head)\.|(^|\.)pooler\.dense\.|\.(position|token_type)_ids$")
    return _encoder(saved, backbone, width, head, dropout)


def distilbert(saved: Checkpoint) -> TextModel:
    config = saved.config
    saved.enter("distilbert")
    width, inner = config.count("dim", 768), config.count("hidden_dim", 3072)
    p, rows = config.get("dropout", 0.1), config.count("max_position_embeddings", 512)

    def block(at: str) -> TransformerBlock:
        names = {"query": "q_lin", "key": "k_lin", "value": "v_lin", "output": "out_lin"}
        attention = SelfAttention(
            **{
                ours: saved.linear(f"{at}.attention.{it}", width, width)
                for ours, it in names.items()
            },
            depth=head_depth(width, config.count("n_heads", 12)),
            dropout=config.get("attention_dropout", 0.1),
            is_causal=False,
        )
        mlp = chain(
            saved.linear(f"{at}.ffn.lin1", width, inner),
            activation(config.get("activation", "gelu")),
            saved.linear(f"{at}.ffn.lin2", inner, width),
            layer.Dropout(p),
        )
        return TransformerBlock(
            attention=attention,
            attention_norm=saved.layer_norm(f"{at}.sa_layer_norm", width, 1e-12),
            mlp=mlp,
            mlp_norm=saved.layer_norm(f"{at}.output_layer_norm", width, 1e-12),
            norm_first=False,
        )

    vocabulary, padding = config.count("vocab_size"), config.get("pad_token_id", 0)
    backbone = TextTransformer(
        tokens=saved.embedding("embeddings.word_embeddings", vocabulary, width, padding),
        positions=saved.embedding("embeddings.position_embeddings", rows, width),
        embedding=chain(saved.layer_norm("embeddings.LayerNorm", width, 1e-12), layer.Dropout(p)),
        blocks=FeedForwardNet(
            block(f"transformer.layer.{n}") for n in range(config.count("n_layers", 6))
        ),
        context=rows,
    )
    head = None
    if _task(saved) == "SequenceClassification":
        hidden = saved.linear("/pre_classifier", width, width), layer.ReLU()
        dropout = layer.Dropout(config.get("seq_classif_dropout", 0.2))
        head = chain(*hidden, dropout, classifier(saved, "/classifier", width))
    saved.ignore(r"^vocab_(transform|layer_norm|projector)\.|\.position_ids$")
    return _encoder(saved, backbone, width, head, layer.Dropout(p))


def gpt2(saved: Checkpoint) -> TextModel:
    config = saved.config
    saved.enter("transformer")
    config.require(
        scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False
    )
    width, rows = config.count("n_embd", 768), config.count("n_positions", 1024)
    inner, eps = config.count("n_inner", 4 * width), config.get("layer_norm_epsilon", 1e-5)

    def projection(name: str, inputs: int) -> FeedForwardNet:
        (dense,) = saved.linears(name, inputs, width, 1, is_transposed=True)
        return chain(dense, layer.Dropout(config.get("resid_pdrop", 0.1)))

    def block(at: str) -> TransformerBlock:
        query, key, value = saved.linears(f"{at}.attn.c_attn", width, width, 3, is_transposed=True)
        attention = SelfAttention(
            query=query,
            key=key,
            value=value,
            output=projection(f"{at}.attn.c_proj", width),
            depth=head_depth(width, config.count("n_head", 12)),
            dropout=config.get("attn_pdrop", 0.1),
            is_causal=True,
        )
        mlp = chain(
            *saved.linears(f"{at}.mlp.c_fc", width, inner, 1, is_transposed=True),
            activation(config.get("activation_function", "gelu_new")),
            *projection(f"{at}.mlp.c_proj", inner),
        )
        return TransformerBlock(
            attention=attention,
            attention_norm=saved.layer_norm(f"{at}.ln_1", width, eps),
            mlp=mlp,
            mlp_norm=saved.layer_norm(f"{at}.ln_2", width, eps),
            norm_first=True,
        )

    backbone = TextTransformer(
        tokens=saved.embedding("wte", config.count("vocab_size"), width),
        positions=saved.embedding("wpe", rows, width),
        embedding=layer.Dropout(config.get("embd_pdrop", 0.1)),
        blocks=FeedForwardNet(block(f"h.{n}") for n in range(config.count("n_layer", 12))),
        norm=saved.layer_norm("ln_f", width, eps),
        context=rows,
    )
    saved.ignore(r"\.attn\.(masked_)?bias$")
    return _decoder(saved, backbone, width, config.get("tie_word_embeddings", True))


def llama(saved: Checkpoint) -> TextModel:
    """Mistral and Qwen too."""
    config, kind = saved.config, saved.config["model_type"]
    saved.enter("model")
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads, eps = config.count("num_attention_heads"), config.get("rms_norm_eps", 1e-6)
    groups, depth = (
        config.count("num_key_value_heads", heads),
        config.count("head_dim", width // heads),
    )
    head_depth(heads, groups)
    has_bias, has_mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)

    def block(at: str) -> TransformerBlock:
        def heads_of(name: str, count: int) -> layer.Linear:
            return saved.linear(
                f"{at}.self_attn.{name}", width, count * depth, has_bias or kind == "qwen2"
            )

        def norm_of(name: str) -> Any:
            return saved.rms_norm(f"{at}.self_attn.{name}", depth, eps) if kind == "qwen3" else None

        attention = SelfAttention(
            query=heads_of("q_proj", heads),
            key=heads_of("k_proj", groups),
            value=heads_of("v_proj", groups),
            output=saved.linear(f"{at}.self_attn.o_proj", heads * depth, width, has_bias),
            depth=depth,
            dropout=config.get("attention_dropout", 0.0),
            is_causal=True,
            query_norm=norm_of("q_norm"),
            key_norm=norm_of("k_norm"),
        )
        mlp = GatedMLP(
            gate=saved.linear(f"{at}.mlp.gate_proj", width, inner, has_mlp_bias),
            activation=activation(config.get("hidden_act", "silu")),
            up=saved.linear(f"{at}.mlp.up_proj", width, inner, has_mlp_bias),
            down=saved.linear(f"{at}.mlp.down_proj", inner, width, has_mlp_bias),
        )
        return TransformerBlock(
            attention=attention,
            attention_norm=saved.rms_norm(f"{at}.input_layernorm", width, eps),
            mlp=mlp,
            mlp_norm=saved.rms_norm(f"{at}.post_attention_layernorm", width, eps),
            norm_first=True,
        )

    context = config.count("max_position_embeddings", 2048)
    if config.get("use_sliding_window", kind == "mistral"):  # within it, a window hides nothing
        context = min(context, config.count("sliding_window", context))
    backbone = TextTransformer(
        tokens=saved.embedding(
            "embed_tokens", config.count("vocab_size"), width, config.get("pad_token_id")
        ),
        embedding=layer.Identity(),
        blocks=FeedForwardNet(
            block(f"layers.{n}") for n in range(config.count("num_hidden_layers"))
        ),
        norm=saved.rms_norm("norm", width, eps),
        context=context,
        rates=_rotary_rates(config, depth),
    )
    saved.ignore(r"\.rotary_emb\.inv_freq$")
    return _decoder(saved, backbone, width, config.get("tie_word_embeddings", False))


def _rotary_rates(config: Config, depth: int) -> list[float]:
    rope = config.inner("rope_parameters", "rope_scaling")
    kind = rope.get("rope_type", rope.get("type", "default"))
    rates = rope.positive("rope_theta", 1e4) ** -(np.arange(0, depth, 2) / depth)
    if kind == "llama3":  # the slow ones are slowed further, and those between are blended
        turns = rates * rope.positive("original_max_position_embeddings") / math.tau
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        if low > high:
            raise ValueError("config.json: its low_freq_factor is above its high_freq_factor")
        kept = np.interp(turns, (low, high), (0, 1))
        rates = rates * (kept + (1 - kept) / rope.positive("factor"))
    elif kind == "linear":
        rates = rates / rope.positive("factor")
    elif kind not in ("default", "dynamic"):  # that only acts beyond the context
        raise ValueError(
            f"config.json: cysinga does not support rotary scaling of the kind {kind!r}"
        )
    if rope.get("partial_rotary_factor", 1) != 1 or depth % 2:
        raise ValueError("config.json: cysinga does not support rotating a part of each head")
    return list(map(float, rates))


def _task(saved: Checkpoint) -> str:
    """The end of a name such as BertForSequenceClassification."""
    names = saved.config.get("architectures") or [""]
    if not isinstance(names, list) or not isinstance(names[0], str):
        raise ValueError(f"config.json: architectures must be a list of names, not {names!r:.80}")
    return names[0].partition("For")[2]


def classifier(saved: Checkpoint, name: str, width: int, bias: bool = True) -> layer.Linear:
    labels = saved.config.get("id2label")
    return saved.linear(name, width, len(labels) if labels else None, bias)


def _encoder(
    saved: Checkpoint, backbone: Any, width: int, head: Any, dropout: layer.Layer
) -> TextModel:
    if _task(saved) == "TokenClassification":
        head = chain(dropout, classifier(saved, "/classifier", width))
    elif _task(saved) == "QuestionAnswering":
        head = saved.linear("/qa_outputs", width, 2)
    else:
        backbone.pooling = ["mean" if head is None else "cls"]
    model = TextModel(backbone=backbone, head=head, width=width)
    return _with_modules(saved, model) if head is None else model


def _decoder(saved: Checkpoint, backbone: Any, width: int, is_tied: bool) -> TextModel:
    if _task(saved) == "SequenceClassification":
        backbone.pooling = ["last"]
        return TextModel(
            backbone=backbone, head=classifier(saved, "/score", width, False), width=width
        )
    if (saved.folder / "modules.json").exists() or not (is_tied or saved.prefix):
        backbone.pooling = ["mean"]  # it has no head
        saved.ignore(r"^lm_head\.")
        return _with_modules(saved, TextModel(backbone=backbone, width=width))
    head = None
    if saved.has("/lm_head") or not is_tied:
        head = saved.linear("/lm_head", width, len(backbone.tokens.weight), bias=False)
        head = None if is_tied and (head.weight == backbone.tokens.weight).all() else head
    ends = {**saved.config, **Config(saved.folder, "generation_config.json")}.get(
        "eos_token_id", []
    )
    stop_ids = [
        it for it in validate.whole_numbers("its settings", "eos_token_id", ends) if it >= 0
    ]
    return LanguageModel(backbone=backbone, head=head, width=width, stop_ids=stop_ids)


def _with_modules(saved: Checkpoint, model: TextModel) -> TextModel:
    """What sentence-transformers does after the transformer."""
    projection, folders = list[layer.Layer](), [it.name for it in saved.folder.iterdir()]
    for module in read_json(saved.folder, "modules.json") or ():
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind in ("Pooling", "Dense"):
            if path not in folders:
                raise ValueError(f"modules.json names {path} twice, or it is not in its folder")
            folders.remove(path)
        if kind == "Pooling":
            config = Config(saved.folder, f"{path}/config.json")
            modes = np.atleast_1d(config.get("pooling_mode", [])).tolist() or [
                name for name in _POOLINGS.values() if config.get(f"pooling_mode_{name}", False)
            ]
            chosen = [it for mode in modes for it, name in _POOLINGS.items() if mode in (it, name)]
            if not chosen or len(set(chosen)) < len(modes) or "weightedmean" in chosen:
                raise ValueError(f"{path}/config.json: cysinga does not support its pooling")
            model.backbone.pooling, model.width = chosen, model.width * len(chosen)
        elif kind == "Dense" and not model.normalizes:
            inner = Checkpoint(saved.folder / path, saved.files)
            outputs, has_bias = inner.config.count("out_features"), inner.config.get("bias", True)
            projection.append(inner.linear("linear", model.width, outputs, has_bias))
            name = inner.config.get("activation_function", "Tanh").rpartition(".")[2].lower()
            projection += [] if name == "identity" else [activation(name)]
            inner.require_all_taken()
            model.width = outputs
        elif kind == "Normalize":
            model.normalizes = True
        elif kind != "Transformer":
            raise ValueError(f"modules.json: cysinga does not support the module {kind}")
    model.backbone.projection = chain(*projection) if projection else None
    return model
