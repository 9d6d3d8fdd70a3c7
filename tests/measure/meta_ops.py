"""Real torch_npu ops on meta tensors, with outputs supplied for the few that have no shape function."""

import torch

_OUTPUTS = {
    "npu_format_cast": lambda weight, *_: weight,
    "get_npu_format": lambda _: 29,
    "npu_attention_update": lambda lse, outputs, _: (
        outputs[0],
        lse[0],
    ),  # That of 2.9.0 forgets its second output.
    "_npu_reshape_and_cache": lambda **_: None,
    "npu_nsa_compress_attention_infer": lambda query, key, value, scale, heads, kv_heads, size, count, *_, **__: (
        query.new_empty(len(query), heads, value.shape[-1]),
        query.new_empty(len(query), kv_heads, count, dtype=torch.int32),
    ),
    "npu_nsa_select_attention_infer": lambda query, key, value, *_, **__: query.new_empty(
        *query.shape[:3], 128
    ),
}


class MetaOps:
    def __init__(self, real):
        self._real, self.called = real, set()

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not callable(real):
            return real

        def call(*args, **kwargs):
            self.called.add(name)
            try:
                return real(*args, **kwargs)
            except (
                NotImplementedError,
                TypeError,
            ):  # A malformed call gives plain RuntimeError, before dispatch.
                if name not in _OUTPUTS:
                    raise
                return _OUTPUTS[name](*args, **kwargs)

        return call
