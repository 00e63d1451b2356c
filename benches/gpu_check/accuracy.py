"""Small random checkpoints of every architecture, against transformers in f32.

The allowance is the error that transformers itself makes in bf16 on the same tokens.
"""

import copy
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from .harness import Json, Run, Server, require

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 1001
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
# name: (model type, stored precision, query heads, KV heads, head size, other settings)
DECODERS: dict[str, tuple[str, Any, int, int, int, Json]] = {
    "llama3": ("llama", torch.bfloat16, 8, 2, 128, {"rope_scaling": LLAMA3_ROPE}),
    "llama2": ("llama", torch.float16, 2, 2, 64, {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", torch.bfloat16, 4, 1, 128, {"sliding_window": 150}),
    "qwen2": ("qwen2", torch.float32, 7, 1, 64, {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", torch.bfloat16, 4, 2, 128, {}),
}


def make(run: Run, name: str, kind: Any, config: Any, precision: Any) -> tuple[Path, list[Any]]:
    """Saves a random model, and returns it in f32 and in bf16."""
    torch.manual_seed(0)
    model = kind.from_config(config)
    # The usual initial values leave attention flat, biases 0 and norms 1, which hides faults.
    for key, value in model.named_parameters():
        spread = value.shape[1] ** -0.5 if value.dim() == 2 else 0.3
        value.normal_(1.0 if key.lower().endswith("norm.weight") else 0.0, spread)
    folder = run.scratch / name
    copy.deepcopy(model).to(precision).save_pretrained(folder)
    # Loaded anew, since casting a model would round its rope frequencies too.
    precisions = (torch.float32, torch.bfloat16)
    return folder, [kind.from_pretrained(folder, dtype=p).to(DEVICE).eval() for p in precisions]


def require_close(run: Run, label: str, ours: Any, exact: Any, in_bf16: Any) -> None:
    errors, allowed = (ours - exact).abs(), (in_bf16 - exact).abs()
    mean, worst, limit = errors.mean().item(), errors.max().item(), allowed.mean().item()
    run.emit(
        f"  {label}: mean error {mean:.4f}, worst {worst:.4f}; transformers in bf16 {limit:.4f}"
    )
    require(
        mean <= 1.5 * limit and worst <= 15 * limit, f"too far, at value {errors.argmax().item()}"
    )


def compare(run: Run, label: str, models: list[Any], answers: list[Json]) -> None:
    """Scores the tokens that the replica chose, so that sampling cannot lead the two apart."""
    ours: list[float] = []
    theirs: list[list[Any]] = [[], []]
    for choice in (choice for answer in answers for choice in answer["choices"]):
        scores = [score for score in choice["logprobs"]["token_logprobs"] if score is not None]
        tokens = choice["prompt_token_ids"] + choice["token_ids"]
        # On a GPU such an index would fail every later call of torch as well.
        require(max(tokens) < VOCABULARY, f"token {max(tokens)} is outside the vocabulary")
        ids = torch.tensor([tokens], device=DEVICE)
        ours += scores
        for model, scored in zip(models, theirs, strict=True):
            rows = model(ids).logits[0, :-1].float().log_softmax(-1)
            scored.append(rows.gather(1, ids[0, 1:, None])[-len(scores) :, 0].cpu())
    require_close(run, label, torch.tensor(ours), torch.cat(theirs[0]), torch.cat(theirs[1]))


def serve_decoder(run: Run, label: str, server: Server, models: list[Any], longest: int) -> None:
    text = random.Random(0)

    def requests(lengths: list[int], tokens: int) -> list[Json]:
        prompts = [text.choices(range(VOCABULARY), k=length) for length in lengths]
        return [{"prompt": p, "max_tokens": tokens, "logprobs": 0, "seed": 1} for p in prompts]

    mixed = requests([longest, 1, 2, 15, 16, 17, 130], 12)
    answers = server.complete([body | {"echo": True} for body in mixed])
    again = server.complete([mixed[0]])
    cached = again[0]["usage"]["prompt_tokens_details"]["cached_tokens"]
    require(cached > longest // 2, f"only {cached} of {longest} tokens came from the cache")
    # These 20 start in one step, and together outgrow the cache.
    preempted = server.complete([requests([5], (longest + 512) // 15)[0] | {"n": 20}])
    require(server.metric("preemptions_total") > 0, "nothing was preempted")
    compare(run, f"{label}, mixed batch", models, answers)
    compare(run, f"{label}, cache hit and preemption", models, again + preempted)


def check_decoder(run: Run, name: str) -> None:
    kind, precision, heads, kv_heads, head_size, settings = DECODERS[name]
    hidden, inner, longest = (64, 96, 200) if run.small else (512, 2816, 4000)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
        max_position_embeddings=8192,
        **copy.deepcopy(settings),
    )
    folder, models = make(run, name, transformers.AutoModelForCausalLM, config, precision)
    sizes = [f"--kv-cache-tokens={longest + 512}", f"--max-step-tokens={longest // 3}"]
    for label, switches in ((name, []), (f"{name} without graphs", ["--no-cuda-graphs"])):
        with run.replica(folder, *sizes, switches=switches) as server:
            serve_decoder(run, label, server, models, longest)


def write_tokenizer(folder: Path) -> Any:
    names = ["[UNK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(3, VOCABULARY))]
    vocabulary = {name: n for n, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def check_encoder(run: Run, name: str) -> None:
    ranks = name == "reranker"
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=2 if ranks else 4,
        num_labels=1,
    )
    kind = transformers.AutoModelForSequenceClassification if ranks else transformers.AutoModel
    folder, models = make(run, name, kind, config, torch.float32)
    tokenizer, text, query = write_tokenizer(folder), random.Random(0), "w7 w8"
    lengths = [1, 500, 62, 127, *range(5, 45, 2)]
    texts = [" ".join(f"w{text.randrange(3, VOCABULARY)}" for _ in range(n)) for n in lengths]
    with run.replica(folder) as server:
        if ranks:
            rows = server.post("/v1/rerank", {"query": query, "documents": texts})["results"]
            ours = [[row["relevance_score"]] for row in sorted(rows, key=lambda row: row["index"])]
        else:
            rows = server.post("/v1/embeddings", {"input": texts})["data"]
            ours = [row["embedding"] for row in rows]

    def reference(model: Any, document: str) -> Any:
        encoding = tokenizer.encode(query, document) if ranks else tokenizer.encode(document)
        ids, types = (torch.tensor([x], device=DEVICE) for x in (encoding.ids, encoding.type_ids))
        output = model(input_ids=ids, token_type_ids=types)[0][0].float().cpu()
        return output.sigmoid() if ranks else output[0] / output[0].norm()

    exact, in_bf16 = (torch.stack([reference(model, text) for text in texts]) for model in models)
    require_close(run, name, torch.tensor(ours), exact, in_bf16)


def accuracy(run: Run) -> None:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    checks: dict[str, Callable[[Run], None]] = {
        **{name: partial(check_decoder, name=name) for name in DECODERS},
        **{name: partial(check_encoder, name=name) for name in ("embedder", "reranker")},
    }
    run.each(checks)
