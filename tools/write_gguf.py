"""Write a SmolLM2 model as GGUF, since conda-forge's llama.cpp has no converter.

python tools/write_gguf.py MODEL FILE
"""

import json
import sys
from pathlib import Path

import gguf
import numpy
import safetensors
from huggingface_hub import hf_hub_download

model, target = sys.argv[1:]


def fetched(name):
    return Path(hf_hub_download(model, name)).read_bytes()


config, tokenizer = json.loads(fetched("config.json")), json.loads(fetched("tokenizer.json"))
writer = gguf.GGUFWriter(target, "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocabulary = tokenizer["model"]["vocab"]
tokens = sorted(vocabulary, key=vocabulary.get)
special = {token["content"] for token in tokenizer["added_tokens"]}
merges = [
    pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]
]
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types(
    [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
)
writer.add_token_merges(merges)
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_chat_template(json.loads(fetched("tokenizer_config.json"))["chat_template"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
for name, tensor in safetensors.deserialize(fetched("model.safetensors")):
    # A bfloat16 is the upper half of a float32.
    halves = numpy.frombuffer(tensor["data"], numpy.uint16).reshape(tensor["shape"])
    weights = (halves.astype(numpy.uint32) << 16).view(numpy.float32)
    if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves
        rows, columns = weights.shape
        weights = weights.reshape(count, 2, -1, columns).swapaxes(1, 2).reshape(rows, columns)
    stored = weights if weights.ndim == 1 else weights.astype(numpy.float16)
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
