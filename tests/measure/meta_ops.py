"""Real torch_npu ops on meta tensors, with outputs for the few that have no shape function."""

import torch

from opperf_ml.measure.workloads.bench import FRACTAL_NZ


def _attention_update(lses, outputs, update_type):
    """The shape function of 2.9.0 forgets its second output."""
    return outputs[0], lses[0]


def _nsa_compress(query, key, value, scale, heads, kv_heads, block_size, topk, *_, **__):
    output = query.new_empty(len(query), heads, value.shape[-1])
    best_blocks = query.new_empty(len(query), kv_heads, topk, dtype=torch.int32)
    return output, best_blocks


def _nsa_select(query, *_, **__):
    batch, q_len, heads, _ = query.shape
    return query.new_empty(batch, q_len, heads, 128)


_SHAPE_FUNCTIONS = {
    "npu_format_cast": lambda weight, *_: weight,
    "get_npu_format": lambda _: FRACTAL_NZ,
    "npu_attention_update": _attention_update,
    "_npu_reshape_and_cache": lambda **_: None,
    "npu_nsa_compress_attention_infer": _nsa_compress,
    "npu_nsa_select_attention_infer": _nsa_select,
}


class MetaOps:
    """Stands in for torch_npu, and keeps the names of the ops that were `called`."""

    def __init__(self, real_ops):
        self._real_ops = real_ops
        self.called = set()

    def __getattr__(self, name):
        real = getattr(self._real_ops, name)
        if not callable(real):
            return real

        def call(*args, **kwargs):
            self.called.add(name)
            try:
                return real(*args, **kwargs)
            except (NotImplementedError, TypeError):
                # A malformed call is not hidden here: it gives plain RuntimeError, before dispatch.
                if name not in _SHAPE_FUNCTIONS:
                    raise
                return _SHAPE_FUNCTIONS[name](*args, **kwargs)

        return call
