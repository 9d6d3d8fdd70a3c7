"""The encoders that turn images and sound into tokens.

Each reader counts a family's matrices, and leaves out its norms and biases, which are a thousandth
of them. A size that a config omits has the default of the `transformers` package. Which matrices
tensor parallelism splits is as in vLLM.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from opperf_ml.core.constants import assumed, documented
from opperf_ml.core.rounding import ceil_div
from opperf_ml.llm.architecture import Architecture, Tables, Tower
from opperf_ml.llm.architectures.decoder import grouped_attention
from opperf_ml.llm.architectures.settings import longest_context, section
from opperf_ml.llm.config import ModelConfig, listed, size

# From the tower's section of the config, and the whole config.
TowerReader = Callable[[ModelConfig, ModelConfig], Tower]
Towers = Mapping[str, TowerReader]  # By the name of the section.

VISION = "vision_config"
AUDIO = "audio_config"

_COLOURS = 3
_ELEMENT_BYTES = 2
_DEEP_STACK = "deepstack_visual_indexes"
_QWEN3_DEEP_STACK = (8, 16, 24)
_QWEN_IMAGE_TOKENS = assumed(
    16_384, "The limit in the preprocessor files that Qwen publishes, which we do not read."
)
_MROPE_POSITIONS = documented(
    4, "For video, vLLM's M-RoPE table has this many times the positions of the context."
)
_LLAMA4_TILES = documented(17, "The transformers processor's 16 tiles, and one of the whole image.")
_KIMI_PATCHES = documented(16_384, "The default of the transformers image processor.")
_GEMMA4_IMAGE_TOKENS = documented(280, "The default of the transformers image processor.")
_GEMMA4_AUDIO_FRAMES = assumed(750, "Thirty seconds of sound, at 40 ms a frame.")
_MINIMAX_PIXELS = documented(451_584, "The default of the transformers image processor.")


def with_towers(model: Architecture, config: ModelConfig, family: Towers) -> Architecture:
    """The language model, with each tower that the config has a section for."""
    for name in (VISION, AUDIO):
        if config.get(name) is None:
            continue
        read = family.get(name)
        if read is None:
            assumption = f"the encoder in {name} is not covered, so its memory is left out"
            model = replace(model, assumptions=(*model.assumptions, assumption))
            continue
        model = replace(model, towers=(*model.towers, read(section(config, name), config)))
        if read in _QWEN_DEEP_STACKS:
            model = replace(model, tables=_qwen_tables(config, _QWEN_DEEP_STACKS[read]))
    return model


def _qwen_tables(config: ModelConfig, usual_deep_stack: tuple[int, ...]) -> Tables:
    """What images add to the language model: M-RoPE's table, and the deep stack's buffers."""
    vision = {_DEEP_STACK: usual_deep_stack, **section(config, VISION)}
    positions = _MROPE_POSITIONS * (longest_context(config) or 0)
    buffer_width = len(listed(vision, _DEEP_STACK)) * size(config, "hidden_size")
    return Tables(
        whole_bytes=positions * grouped_attention(config).rope_dim * _ELEMENT_BYTES,
        batch_token_bytes=buffer_width * _ELEMENT_BYTES,
    )


def _qwen2_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    width = size(vision, "embed_dim", 1280)
    mlp_width = width * size(vision, "mlp_ratio", 4)
    blocks = size(vision, "depth", 32) * _block(width, mlp_width)
    merger = _merger(_merged_patches(vision) * width, size(vision, "hidden_size", 3584))
    return _qwen_tower(
        vision, width, mlp_width, split=blocks + merger, whole=_video_patch(vision, 14) * width
    )


def _qwen25_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    width = size(vision, "hidden_size", 3584)
    gate_and_up = 2 * size(vision, "intermediate_size", 3420)
    blocks = size(vision, "depth", 32) * _gated_block(width, gate_and_up)
    merger = _merger(_merged_patches(vision) * width, size(vision, "out_hidden_size", 3584))
    return _qwen_tower(
        vision, width, gate_and_up, split=blocks + merger, whole=_video_patch(vision, 14) * width
    )


def _qwen3_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    """Some blocks' outputs (the deep stack) have mergers of their own."""
    vision = {_DEEP_STACK: _QWEN3_DEEP_STACK, **vision}
    width = size(vision, "hidden_size", 1152)
    mlp_width = size(vision, "intermediate_size", 4304)
    blocks = size(vision, "depth", 27) * _block(width, mlp_width)
    merger = _merger(_merged_patches(vision) * width, size(vision, "out_hidden_size", 3584))
    mergers = (1 + len(listed(vision, _DEEP_STACK))) * merger
    embeddings = (_video_patch(vision, 16) + size(vision, "num_position_embeddings", 2304)) * width
    return _qwen_tower(vision, width, mlp_width, split=blocks + mergers, whole=embeddings)


def _qwen35_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    return _qwen3_vision({_DEEP_STACK: (), **vision}, config)


def _qwen_tower(
    vision: ModelConfig, width: int, mlp_width: int, *, split: int, whole: int
) -> Tower:
    return Tower(
        modality="vision",
        parameters=split + whole,
        split_parameters=split,
        width=width,
        mlp_width=mlp_width,
        most_patches=_QWEN_IMAGE_TOKENS * _merged_patches(vision),
        patches_per_token=_merged_patches(vision),
    )


def _qwen25_audio(audio: ModelConfig, config: ModelConfig) -> Tower:
    width = size(audio, "d_model", 1280)
    convolutions = 3 * (size(audio, "num_mel_bins", 128) + width) * width
    projection = width * size(audio, "output_dim", 3584)
    return _qwen_audio_tower(audio, convolutions + projection, is_split=False, frames_per_token=2)


def _qwen3_audio(audio: ModelConfig, config: ModelConfig) -> Tower:
    """Three convolutions each halve the mel bins."""
    width = size(audio, "d_model", 1280)
    channels = size(audio, "downsample_hidden_size", 480)
    bins = ceil_div(size(audio, "num_mel_bins", 128), 2**3)
    convolutions = 3 * 3 * channels * (1 + 2 * channels) + channels * bins * width
    projection = _merger(width, size(audio, "output_dim", 3584))
    return _qwen_audio_tower(audio, convolutions + projection, is_split=True, frames_per_token=1)


def _qwen_audio_tower(
    audio: ModelConfig, beside_blocks: int, *, is_split: bool, frames_per_token: int
) -> Tower:
    width = size(audio, "d_model", 1280)
    mlp_width = size(audio, "encoder_ffn_dim", 5120)
    blocks = size(audio, "encoder_layers", 32) * _block(width, mlp_width)
    return Tower(
        modality="audio",
        parameters=blocks + beside_blocks,
        split_parameters=blocks if is_split else 0,
        width=width,
        mlp_width=mlp_width,
        most_patches=size(audio, "max_source_positions", 1500),
        patches_per_token=frames_per_token,
    )


def _llama4_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    width = size(vision, "hidden_size", 768)
    mlp_width = size(vision, "intermediate_size", 5632)
    patch_size = size(vision, "patch_size", 14)
    tile_patches = (size(vision, "image_size", 448) // patch_size) ** 2 + 1
    blocks = size(vision, "num_hidden_layers", 34) * _block(width, mlp_width)
    adapter = mlp_width * size(vision, "projector_input_dim", 4096)
    adapter += size(vision, "projector_output_dim", 4096) ** 2
    projection = size(vision, "vision_output_dim", 7680) * size(config, "hidden_size")
    split = _COLOURS * patch_size**2 * width + blocks + adapter + projection
    return Tower(
        modality="vision",
        parameters=split + tile_patches * width,
        split_parameters=split,
        width=width,
        mlp_width=mlp_width,
        most_patches=_LLAMA4_TILES * tile_patches,
        patches_per_token=max(mlp_width // width, 1),  # The adapter takes them side by side.
    )


def _kimi_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    """Moonshot's own configs put a prefix before the names that `transformers` has."""
    vision = {
        name.removeprefix("vt_").removeprefix("init_"): value for name, value in vision.items()
    }
    width = size(vision, "hidden_size", 1152)
    mlp_width = size(vision, "intermediate_size", 4304)
    merged_patches = prod(_sizes(vision, "merge_kernel_size") or (2, 2))
    blocks = size(vision, "num_hidden_layers", 27) * _block(width, mlp_width)
    positions = size(vision, "pos_emb_height", 64) * size(vision, "pos_emb_width", 64)
    embeddings = (_COLOURS * size(vision, "patch_size", 14) ** 2 + positions) * width
    merger = _merger(merged_patches * width, size(config, "hidden_size"))
    return Tower(
        modality="vision",
        parameters=embeddings + blocks + merger,
        split_parameters=blocks,
        width=width,
        mlp_width=mlp_width,
        most_patches=_KIMI_PATCHES,
        patches_per_token=merged_patches,
    )


def _gemma3_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    """SigLIP, which scales every image to one size."""
    width = size(vision, "hidden_size", 768)
    mlp_width = size(vision, "intermediate_size", 3072)
    patch_size = size(vision, "patch_size", 16)
    patches = (size(vision, "image_size", 224) // patch_size) ** 2
    blocks = size(vision, "num_hidden_layers", 12) * _block(width, mlp_width)
    embeddings = (_COLOURS * patch_size**2 + patches) * width
    return Tower(
        modality="vision",
        parameters=embeddings + blocks + width * size(config, "hidden_size"),
        split_parameters=blocks,
        width=width,
        mlp_width=mlp_width,
        most_patches=patches,
        patches_per_token=max(patches // size(config, "mm_tokens_per_image", 256), 1),
    )


def _gemma4_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    width = size(vision, "hidden_size", 768)
    gate_and_up = 2 * size(vision, "intermediate_size", 3072)
    pooled_patches = size(vision, "pooling_kernel_size", 3) ** 2
    blocks = size(vision, "num_hidden_layers", 16) * _gated_block(width, gate_and_up)
    positions = 2 * size(vision, "position_embedding_size", 10_240)  # A table for each axis.
    embeddings = (_COLOURS * size(vision, "patch_size", 16) ** 2 + positions) * width
    return Tower(
        modality="vision",
        parameters=embeddings + blocks + width * size(config, "hidden_size"),
        split_parameters=0,
        width=width,
        mlp_width=gate_and_up,
        most_patches=_GEMMA4_IMAGE_TOKENS * pooled_patches,
        patches_per_token=pooled_patches,
    )


def _gemma4_audio(audio: ModelConfig, config: ModelConfig) -> Tower:
    """A Conformer: each block has two MLPs, attention with relative keys, and a convolution."""
    width = size(audio, "hidden_size", 1024)
    mlp_width = 4 * width
    mlps = 2 * 2 * width * mlp_width
    attention = 5 * width**2
    convolution = 3 * width**2 + size(audio, "conv_kernel_size", 5) * width
    blocks = size(audio, "num_hidden_layers", 12) * (mlps + attention + convolution)
    subsampling = prod(_sizes(audio, "subsampling_conv_channels") or (128, 32)) // 4 * width
    projections = size(audio, "output_proj_dims", 1536) * (width + size(config, "hidden_size"))
    return Tower(
        modality="audio",
        parameters=subsampling + blocks + projections,
        split_parameters=0,
        width=width,
        mlp_width=mlp_width,
        most_patches=_GEMMA4_AUDIO_FRAMES,
        patches_per_token=1,
    )


def _minimax_vision(vision: ModelConfig, config: ModelConfig) -> Tower:
    """One MLP widens each patch to the language model's width, and another merges them."""
    width = size(vision, "hidden_size", 1280)
    mlp_width = size(vision, "intermediate_size", 5120)
    hidden = size(config, "hidden_size")
    blocks = size(vision, "num_hidden_layers", 32) * _block(width, mlp_width)
    inner = size(config, "projector_hidden_size", 6144)
    projections = inner * (width + hidden) + inner * (_merged_patches(vision) * hidden + hidden)
    return Tower(
        modality="vision",
        parameters=_video_patch(vision, 14) * width + blocks + projections,
        split_parameters=blocks + projections,
        width=width,
        mlp_width=mlp_width,
        most_patches=_MINIMAX_PIXELS // size(vision, "patch_size", 14) ** 2,
        patches_per_token=_merged_patches(vision),
    )


def _block(width: int, mlp_width: int) -> int:
    """Attention's four matrices, and an MLP's two."""
    return 4 * width**2 + 2 * width * mlp_width


def _gated_block(width: int, gate_and_up: int) -> int:
    return 4 * width**2 + 3 * width * gate_and_up // 2


def _merger(inputs: int, outputs: int) -> int:
    """An MLP that is as wide as its input."""
    return inputs * (inputs + outputs)


def _merged_patches(vision: ModelConfig) -> int:
    return size(vision, "spatial_merge_size", 2) ** 2


def _video_patch(vision: ModelConfig, usual_patch_size: int) -> int:
    """The values in a patch that spans several frames."""
    pixels = size(vision, "patch_size", usual_patch_size) ** 2
    return _COLOURS * pixels * size(vision, "temporal_patch_size", 2)


def _sizes(config: ModelConfig, name: str) -> list[int]:
    return [size({name: value}, name) for value in listed(config, name)]


# Qwen's vision towers, each with the deep stack of a config that names none.
_QWEN_DEEP_STACKS: dict[TowerReader, tuple[int, ...]] = {
    _qwen2_vision: (),
    _qwen25_vision: (),
    _qwen3_vision: _QWEN3_DEEP_STACK,
    _qwen35_vision: (),
}
NONE: Towers = {}
QWEN2_VL: Towers = {VISION: _qwen2_vision}
QWEN25_VL: Towers = {VISION: _qwen25_vision}
QWEN25_OMNI: Towers = {VISION: _qwen25_vision, AUDIO: _qwen25_audio}
QWEN3_VL: Towers = {VISION: _qwen3_vision}
QWEN3_OMNI: Towers = {VISION: _qwen3_vision, AUDIO: _qwen3_audio}
QWEN35: Towers = {VISION: _qwen35_vision}
LLAMA4: Towers = {VISION: _llama4_vision}
KIMI: Towers = {VISION: _kimi_vision}
GEMMA3: Towers = {VISION: _gemma3_vision}
GEMMA4: Towers = {VISION: _gemma4_vision, AUDIO: _gemma4_audio}
MINIMAX: Towers = {VISION: _minimax_vision}
