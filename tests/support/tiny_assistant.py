"""A small assistant with random weights, which drafts for a TinyGemma."""

from dataclasses import dataclass

from tests.support.tiny import companion_path
from tests.support.tiny_gemma import TinyGemma


@dataclass
class TinyAssistant(TinyGemma):
    architecture: str = "gemma4-assistant"
    target_hidden: int = 256

    @classmethod
    def of(cls, target, **fields):
        same = "type", "n_vocab", "n_kv_heads", "head_size", "window"
        own = {"target_hidden": target.hidden, "hidden": target.hidden // 2, "ffn": 96, "seed": 2}
        return cls(**{name: getattr(target, name) for name in same} | own | fields)

    def write_beside(self, path):
        return self.write(companion_path(path))

    def _own_keys(self):
        return super()._own_keys() | {
            "embedding_length_out": self.target_hidden,
            "nextn_predict_layers": self.n_layers,
            "attention.shared_kv_layers": self.n_layers,
            "final_logit_softcapping": None,
        }

    def _layer_shapes(self, layer):
        shapes = super()._layer_shapes(layer).items()
        return {role: shape for role, shape in shapes if not role.startswith(("attn_k", "attn_v"))}

    def _shapes(self):
        yield from super()._shapes()
        yield "nextn.pre_projection", (self.hidden, 2 * self.target_hidden)
        yield "nextn.post_projection", (self.target_hidden, self.hidden)
