"""What is known of vLLM's flags and environment variables, as patterns of their names.

A setting inside a JSON argument is named as vLLM's dotted form names it.
"""

from fnmatch import fnmatchcase

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
}


class Patterns:
    def __init__(self, text: str) -> None:
        self._patterns = text.split()

    def __contains__(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)

    def starting_with(self, prefix: str) -> set[str]:
        return {name for name in self._patterns if name.startswith(prefix) and "*" not in name}


# Flags that take no value, and those that take several.
SWITCHES = Patterns("""
    --enable-* --disable-* --skip-* --enforce-eager --async-scheduling --trust-remote-code
    --headless --language-model-only --data-parallel-*-lb
""")
LISTS = Patterns("""
    --served-model-name --cudagraph-capture-sizes --cuda-graph-sizes --api-key --lora-modules
    --allowed-media-domains --ignore-patterns --logits-processors
""")

# vLLM takes any unambiguous beginning of a flag, and these are the ones that decide a deployment.
MODELLED = Patterns("""
    --model --tensor-parallel-size --data-parallel-size --pipeline-parallel-size
    --decode-context-parallel-size --prefill-context-parallel-size --enable-expert-parallel
    --quantization --dtype --kv-cache-dtype --speculative-config --compilation-config
    --enforce-eager --cudagraph-capture-sizes --max-cudagraph-capture-size --hf-overrides
    --gpu-memory-utilization --max-num-batched-tokens --max-num-seqs --max-model-len --block-size
    --enable-prefix-caching --enable-chunked-prefill --async-scheduling --kv-cache-memory-bytes
    --language-model-only
""")

# These change neither a step's time nor a device's memory.
HARMLESS = Patterns("""
    --host --port --uds --api-key --root-path --ssl-* --allow-credentials --allowed-* --middleware
    --served-model-name --seed --trust-remote-code --*revision --download-dir --hf-token
    --tokenizer --tokenizer-mode --skip-tokenizer-init --config-format --load-format
    --model-loader-extra-config* --safetensors-* --ignore-patterns --use-tqdm-on-load
    --*chat-template* --*generation-config* --response-role --tool-* --enable-auto-tool-choice
    --reasoning-* --*-log-* --log-* --otlp-* --enable-prompt-tokens-details
    --enable-force-include-usage --enable-request-id-headers --disable-fastapi-docs
    --headless --api-server-count --nnodes --node-rank --master-* --*-timeout* --swap-space
    --data-parallel-address --data-parallel-rpc-port --data-parallel-size-local
    --data-parallel-*rank --data-parallel-backend --data-parallel-*-lb --device-ids
    --*kv-cache-interleave-size --mm-processor-cache-* --profiler-config* --kv-events-config*
    --speculative-config.model --compilation-config.cache_dir --additional-config.refresh

    PATH PYTHONPATH PYTHONHASHSEED PYTHONUNBUFFERED LD_LIBRARY_PATH TZ LANG LC_* *_PROXY *_proxy
    HF_* MODELSCOPE_* TRANSFORMERS_* TOKENIZERS_* RAY_* DO_NOT_TRACK *_VISIBLE_DEVICES
    *_SOCKET_IFNAME *_IP *_ADDR *_PORT *_PORT_RANGE *TIMEOUT* *_LOG_* *_LOGGING_* *_HOME *_PATH
    NCCL_DEBUG ASCEND_SLOG_* VLLM_USE_MODELSCOPE VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_API_KEY
    VLLM_NO_USAGE_STATS VLLM_WORKER_MULTIPROC_METHOD VLLM_CACHE_ROOT VLLM_TORCH_PROFILER_*
    VLLM_USE_V1 VLLM_VERSION VLLM_NIXL_SIDE_CHANNEL_HOST
""")

# These do, and are not modelled. They are off by default, so turning one off is harmless.
OPTIONAL_FEATURES = Patterns("""
    --enable-lora --enable-eplb --enable-dbo --enable-sleep-mode --cpu-offload-gb
    --speculative-config.enforce_eager --additional-config.*.enabled --additional-config.*eplb*
    --additional-config.multistream_* --additional-config.enable_flashcomm*
    VLLM_ASCEND_ENABLE_FLASHCOMM* VLLM_ASCEND_ENABLE_FUSED_MC2 VLLM_ASCEND_ENABLE_PREFETCH*
    VLLM_ASCEND_BALANCE_SCHEDULING *_LAUNCH_BLOCKING DYNAMIC_EPLB VLLM_BATCH_INVARIANT
""")
# And so do these, whatever their value.
UNMODELLED = Patterns("""
    --additional-config* --compilation-config.* --speculative-config.* --kv-transfer-config*
    --optimization-level --performance-mode --distributed-executor-backend --*-backend
    --attention-config* --kernel-config* --eplb-config* --expert-placement-strategy --dbo-*
    --*lora* --*offload* --num-gpu-blocks-override --mamba-* --mm-* --limit-mm-per-prompt*
    --skip-mm-profiling --disable-custom-all-reduce --disable-cascade-attn
    --disable-sliding-window --disable-hybrid-kv-cache-manager --scheduler-* --scheduling-policy
    --long-prefill-token-threshold --max-*-partial-prefills --stream-interval --model-impl
    --runner --convert --task --worker-cls --numa-* --structured-outputs-config*
    --cuda-graph-sizes

    HCCL_* NCCL_* OMP_* PYTORCH_*ALLOC_CONF LD_PRELOAD TASK_QUEUE_ENABLE CPU_AFFINITY_CONF
    VLLM_ASCEND_* VLLM_*_BACKEND VLLM_USE_* VLLM_ROCM_* VLLM_CPU_* ASCEND_BUFFER_POOL
    OPPERF_ML_SCHEDULER
""")
