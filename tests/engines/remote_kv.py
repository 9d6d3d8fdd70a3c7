"""A KV connector for the virtual engine, as on the decode side of a split fleet."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.outputs import KVConnectorOutput

from tests.engines.virtual_engine import VirtualEngine

KV_TRANSFER = {
    "kv_connector": "RemoteConnector",
    "kv_connector_module_path": __name__,
    "kv_role": "kv_consumer",
}
PREFILLED_ELSEWHERE = {"kv_transfer_params": {"do_remote_prefill": True}}
STORED_TOKEN = 9  # Half of a prompt that begins with it is in a store, unknown to the request.


class RemoteConnector(base.KVConnectorBase_V1):
    """It loads in the background, and keeps the ids of the requests whose loads have begun."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loading = set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.kv_transfer_params:
            return request.num_prompt_tokens - num_computed_tokens, True
        if request.prompt_token_ids[0] == STORED_TOKEN:
            return request.num_prompt_tokens // 2, True
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            self.loading.add(request.request_id)

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def start_load_kv(self, *args, **kwargs): ...
    def wait_for_layer_load(self, *args, **kwargs): ...
    def save_kv_layer(self, *args, **kwargs): ...
    def wait_for_save(self): ...


class LoadingEngine(VirtualEngine):
    """A load ends with the step in which it begins."""

    def begin_step(self):
        has_work = super().begin_step()
        connector = self.scheduler.connector
        if connector.loading:
            _, model_output, _ = self.in_flight[-1]
            model_output.kv_connector_output = KVConnectorOutput(finished_recving=connector.loading)
            connector.loading = set()
        return has_work
