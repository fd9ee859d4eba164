"""Small text models in the forms that exporters write, and ONNX Runtime without a cache as their oracle."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser
from support.models import floats

VOCABULARY, WIDTH, LAYERS = 40, 32, 2
CACHE = "[batch, 2, past, 16]"
CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[2] at12 = {1, 2},
    int64[4] heads = {0, 0, 2, 16}, int64[3] merged = {0, 0, 32}, float open = {0}, float shut = {-1e30},
    float scale = {0.25}"""
CAUSAL_BIAS = """
    mask_shape = Shape(attention_mask) total = Gather(mask_shape, one)
    ids_shape = Shape(input_ids) count = Gather(ids_shape, one) seen = Sub(total, count)
    keys = Range(zero, total, one) queries = Range(seen, total, one) column = Unsqueeze(queries, at1)
    earlier = LessOrEqual(keys, column) wide = Unsqueeze(attention_mask, at12) real = Cast <to = 9> (wide)
    visible = And(earlier, real) bias = Where(visible, open, shut)
    mask32 = Cast <to = 6> (attention_mask) total32 = Cast <to = 6> (total)
    ones = ReduceSum <keepdims = 0> (attention_mask, at1) last = Sub(ones, one) last32 = Cast <to = 6> (last)
"""


def _split(name):
    return f"{name}r = Reshape({name}, heads) {name}h = Transpose <perm = [0, 2, 1, 3]> ({name}r) "


def _eager(result, queries, keys, values, bias):
    r = result
    return f"""{r}t = Transpose <perm = [0, 1, 3, 2]> ({keys}) {r}s = MatMul({queries}, {r}t) {r}m = Mul({r}s, scale)
        {r}b = Add({r}m, {bias}) {r}w = Softmax({r}b) {r}o = MatMul({r}w, {values})
        {r}u = Transpose <perm = [0, 2, 1, 3]> ({r}o) {r} = Reshape({r}u, merged) """


_PAST, _PRESENT = '"past_key_values.#.key", "past_key_values.#.value"', '"present.#.key", "present.#.value"'
_PROJECT = "q# = MatMul(x#, wq#) k# = MatMul(x#, wk#) v# = MatMul(x#, wv#) "
_HEADS = _PROJECT + _split("q#") + _split("k#") + _split("v#")
_JOIN = """"present.#.key" = Concat <axis = 2> ("past_key_values.#.key", k#h)
    "present.#.value" = Concat <axis = 2> ("past_key_values.#.value", v#h) """
_ATTEND = _eager("a#", "q#h", '"present.#.key"', '"present.#.value"', "bias")
FORMS = {
    "concat": _HEADS + _JOIN + _ATTEND,
    # The cache passes through another op, so it cannot grow in place.
    "copied": _HEADS + 'c# = Min("past_key_values.#.key", most) '
    + _JOIN.replace('"past_key_values.#.key"', "c#") + _ATTEND,
    # Attention joins the keys for itself, so nothing reads what is appended.
    "unread": _HEADS + _JOIN + 'j# = Concat <axis = 2> ("past_key_values.#.key", k#h) '
    + _eager("a#", "q#h", "j#", '"present.#.value"', "bias"),
    "GroupQueryAttention": _PROJECT
    + f"""a#, {_PRESENT} = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2, do_rotary = 1>
        (q#, k#, v#, {_PAST}, last32, total32, cosines, sines) """,
    "MultiHeadAttention": _PROJECT
    + f'a#, {_PRESENT} = com.microsoft.MultiHeadAttention <num_heads = 2> (q#, k#, v#, "", "", bias, {_PAST}) ',
    "Attention": """a#, present_# = com.microsoft.Attention <num_heads = 2, unidirectional = 1>
        (x#, wqkv#, no_bias, mask32, past_#) """,
}  # fmt: skip


def _weights(text):
    shapes = {"table": (VOCABULARY, WIDTH), "places": (1024, WIDTH), "head": (WIDTH, VOCABULARY)}
    shapes |= {f"w{part}{n}": (WIDTH, WIDTH) for part in ("q", "k", "v", "ck", "cv") for n in range(LAYERS)}
    shapes |= {f"wqkv{n}": (WIDTH, 3 * WIDTH) for n in range(LAYERS)}
    weights = {name: floats(*shape, seed=n) * np.float32(0.3) for n, (name, shape) in enumerate(shapes.items())}
    angles = np.arange(1024, dtype="f")[:, None] * 0.5 ** np.arange(8, dtype="f")
    weights |= {"cosines": np.cos(angles), "sines": np.sin(angles), "no_bias": np.zeros(3 * WIDTH, "f")}
    weights |= {"table": weights["table"] * 3, "most": np.array(1e9, "f")}
    return [numpy_helper.from_array(value, name) for name, value in weights.items() if name in text]


def _save(path, text):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]> {text}')
    model.graph.initializer.extend(_weights(text))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def _layers(text, separator=" "):
    return separator.join(text.replace("#", str(n)).replace("@", str(n + 1)) for n in range(LAYERS))


def _declared(names, shape):
    return _layers(", ".join(f"float{shape} {name}" for name in names.split(", ")), ", ")


def write_decoder(folder, form="concat", **config):
    past, present, shape = _PAST, _PRESENT, CACHE
    if form == "Attention":
        past, present, shape = "past_#", "present_#", "[2, batch, 2, past, 16]"
    positions, embed = "int64[batch, n] position_ids,", "p = Gather(places, position_ids) x0 = Add(e, p)"
    if form == "GroupQueryAttention":
        positions, embed = "", "x0 = Identity(e)"
    text = f"""decoder (int64[batch, n] input_ids, int64[batch, all] attention_mask, {positions}
        {_declared(past, shape)})
        => (float[batch, n, {VOCABULARY}] logits, {_declared(present, shape.replace("past", "all"))}) <{CONSTANTS}> {{
        {CAUSAL_BIAS} e = Gather(table, input_ids) {embed}
        {_layers(FORMS[form] + "y# = Add(x#, a#) x@ = Sin(y#)")}
        logits = MatMul(x{LAYERS}, head)
    }}"""
    path = _save(folder / "model.onnx", text)
    (folder / "config.json").write_text(json.dumps(config))
    return path


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def _empty_caches(session):
    sizes = {"batch": 1, "past": 0}
    caches = [each for each in session.get_inputs() if each.name.startswith("past")]
    return {each.name: np.zeros([sizes.get(n, n) for n in each.shape], "f") for each in caches}


def decoder_oracle(path):
    """A function from a whole sequence to the logits of its next token."""
    session = _session(path)

    def logits(tokens):
        known = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        known |= {"position_ids": np.arange(len(tokens))[None], "use_cache_branch": np.array([False])}
        feeds = {each.name: known[each.name] for each in session.get_inputs() if each.name in known}
        return session.run(["logits"], feeds | _empty_caches(session))[0][0, -1]

    return logits


def greedy(logits, prompt, count, stops=()):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(tokens).argmax()))
        if tokens[-1] in stops:
            break
    return tokens[len(prompt) :]


def _branch(is_first):
    """As in Optimum's files, later steps have no causal mask, and return empty caches for the encoder."""
    own, cross = (
        [f'"past_key_values.#.{side}.{part}"' for part in ("key", "value")] for side in ("decoder", "encoder")
    )
    if is_first:
        caches = "ok# = Identity(k#h) ov# = Identity(v#h) "
        caches += "ck# = MatMul(encoder_hidden_states, wck#) cv# = MatMul(encoder_hidden_states, wcv#) "
        caches, cross = caches + _split("ck#") + _split("cv#"), ["ck#h", "cv#h"]
        bias = """shape = Shape(input_ids) count = Gather(shape, one) keys = Range(zero, count, one)
            column = Unsqueeze(keys, at1) earlier = LessOrEqual(keys, column) bias = Where(earlier, open, shut)"""
    else:
        caches = f"ok# = Concat <axis = 2> ({own[0]}, k#h) ov# = Concat <axis = 2> ({own[1]}, v#h) "
        caches += "".join(f"{name} = Constant <value = float[0, 2, 1, 16] {{}}> () " for name in ("ck#h", "cv#h"))
        bias = "bias = Identity(open)"
    layer = _HEADS + caches + _eager("a#", "q#h", "ok#", "ov#", "bias") + _eager("b#", "q#h", *cross, "source_bias")
    outputs = _declared("ok#, ov#, ck#h, cv#h", "[?, 2, ?, 16]")
    return f"""branch () => (float[?, ?, {VOCABULARY}] scores, {outputs}) {{
        {bias} wide = Unsqueeze(encoder_attention_mask, at12) real = Cast <to = 9> (wide)
        source_bias = Where(real, open, shut) x0 = Gather(table, input_ids)
        {_layers(layer + "y# = Sum(x#, a#, b#) x@ = Sin(y#)")}
        scores = MatMul(x{LAYERS}, head)
    }}"""


def write_encoder_decoder(folder, **config):
    encoder = """encoder (int64[batch, n] input_ids, int64[batch, n] attention_mask)
        => (float[batch, n, 32] last_hidden_state) { e = Gather(table, input_ids) last_hidden_state = Tanh(e) }"""
    _save(folder / "encoder_model.onnx", encoder)
    past = ", ".join(
        f'"past_key_values.#.{side}.{part}"' for side in ("decoder", "encoder") for part in ("key", "value")
    )
    present = past.replace("past_key_values", "present")
    text = f"""decoder (int64[batch, n] input_ids, int64[batch, source] encoder_attention_mask,
        float[batch, source, 32] encoder_hidden_states, {_declared(past, CACHE)}, bool[1] use_cache_branch)
        => (float[batch, n, {VOCABULARY}] logits, {_declared(present, "[?, 2, ?, 16]")}) <{CONSTANTS}> {{
        logits, {_layers(present, ", ")} = If <then_branch = {_branch(False)}, else_branch = {_branch(True)}>
            (use_cache_branch)
    }}"""
    path = _save(folder / "decoder_model_merged.onnx", text)
    (folder / "config.json").write_text(json.dumps({"is_encoder_decoder": True, "decoder_start_token_id": 0} | config))
    return path


def write_merged_decoder(folder):
    """The merged decoder alone. Its cross attention reads constants."""
    model = onnx.load(path := write_encoder_decoder(folder))
    for values in (model.graph.input, model.graph.output):
        for value in [value for value in values if "encoder" in value.name]:
            values.remove(value)
    hidden, weights = floats(1, 3, WIDTH), {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    fixed = {"encoder_hidden_states": hidden, "encoder_attention_mask": np.ones((1, 3), np.int64)}
    for n in range(LAYERS):
        for part in ("key", "value"):
            heads = (hidden @ weights[f"wc{part[0]}{n}"]).reshape(1, 3, 2, 16)
            fixed[f"past_key_values.{n}.encoder.{part}"] = heads.swapaxes(1, 2)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in fixed.items())
    onnx.save(model, path)
    return path


def encoded_feeds(folder, source):
    mask = np.ones((1, len(source)), np.int64)
    (hidden,) = _session(folder / "encoder_model.onnx").run(None, {"input_ids": [source], "attention_mask": mask})
    return {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}


def encoder_decoder_oracle(folder, source):
    session = _session(folder / "decoder_model_merged.onnx")
    feeds = encoded_feeds(folder, source) | _empty_caches(session) | {"use_cache_branch": np.array([False])}
    return lambda tokens: session.run(["logits"], feeds | {"input_ids": np.array([tokens])})[0][0, -1]


def write_tokenizer(folder, template=None):
    """Words, each after a space, and the three bytes of a euro sign. Returns each token's text."""
    words = ["</s>", "<0xE2>", "<0x82>", "<0xAC>", "▁user", "▁assistant", "▁system", "▁\x1b[2J"]
    words += [f"▁w{n}" for n in range(len(words), VOCABULARY)]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    described = {
        "version": "1.0",
        "truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [{"id": 0, "content": "</s>", "special": True, **flags}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        "decoder": {"type": "Sequence", "decoders": [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": "</s>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(described))
    config = {"chat_template": template, "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return [word.replace("▁", " ") for word in ["", *words[1:]]]


TEMPLATE = (
    "{% for m in messages %}{% generation %}{{ m.role }} {{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
