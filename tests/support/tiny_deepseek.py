"""A small model of DeepSeek V3's form, with latent attention and random weights."""

from dataclasses import dataclass

from tests.support.tiny import TinyModel


@dataclass
class TinyDeepSeek(TinyModel):
    """`head_size` is that of a head's key, the last `rope_size` of which turns."""

    architecture: str = "deepseek2"
    n_dense_layers: int = 1
    n_kv_heads: int = 1
    rope_size: int | None = 32
    latent_size: int = 96
    value_size: int = 32
    query_rank: int = 64  # or 0

    def _own_keys(self):
        return super()._own_keys() | {
            "attention.key_length": self.latent_size + self.rope_size,
            "attention.value_length": self.latent_size,
            "attention.key_length_mla": self.head_size,
            "attention.value_length_mla": self.value_size,
            "attention.kv_lora_rank": self.latent_size,
            "attention.q_lora_rank": self.query_rank,
        }

    def _attention_shapes(self):
        n_queries, rank = self.n_heads * self.head_size, self.query_rank
        low = {"attn_q_a": (rank, self.hidden), "attn_q_a_norm": (rank,)}
        queries = low | {"attn_q_b": (n_queries, rank)}
        return (queries if rank else {"attn_q": (n_queries, self.hidden)}) | {
            "attn_norm": (self.hidden,),
            "attn_kv_a_mqa": (self.latent_size + self.rope_size, self.hidden),
            "attn_kv_a_norm": (self.latent_size,),
            "attn_k_b": (self.n_heads, self.latent_size, self.head_size - self.rope_size),
            "attn_v_b": (self.n_heads, self.value_size, self.latent_size),
            "attn_output": (self.hidden, self.n_heads * self.value_size),
        }
