"""vLLM's own command line, HTTP server, scheduler and model code, with a small model runner for the CPU."""

import pytest
import torch
from torch.nn import functional

from tests.dispatch.integrations.vllm import vllm_on_cpu  # before vLLM chooses a platform

# isort: split
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from tests.dispatch import stand_in


class Worker(vllm_on_cpu.Worker):
    """It keeps each request's keys and values itself, so vLLM sees a model with no KV cache."""

    def init_device(self):
        self.requests, self.step = {}, {}
        Attention.forward = lambda layer, *parts, **_: self.attend(layer, *parts)
        with set_current_vllm_config(self.vllm_config):
            super().init_device()

    def attend(self, layer, *parts):
        outputs = []
        pieces = (each.unflatten(-1, (-1, layer.head_size)).split(list(self.step.values())) for each in parts)
        for name, q, k, v in zip(self.step, *pieces, strict=True):
            cache = self.requests[name]["cache"]
            k, v = cache[layer] = (
                [torch.cat(each) for each in zip(cache[layer], (k, v), strict=True)] if layer in cache else (k, v)
            )
            heads = (each.transpose(0, 1)[None].float() for each in (q, k, v))
            out = functional.scaled_dot_product_attention(*heads, is_causal=len(q) > 1, enable_gqa=True)
            outputs.append(out[0].transpose(0, 1).flatten(1).to(q.dtype))
        return torch.cat(outputs)

    @torch.inference_mode()
    def execute_model(self, scheduled):
        for name in scheduled.finished_req_ids:
            self.requests.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            self.requests[new.req_id] = {
                "tokens": list(new.prompt_token_ids),
                "cache": {},
                "asked": new.sampling_params,
            }
        self.step = dict(scheduled.num_scheduled_tokens)
        self.output = ModelRunnerOutput(**rows_of(list(self.step)))
        if not self.step:
            return self.output
        requests = [(self.requests[name], count) for name, count in self.step.items()]
        tokens = torch.tensor([token for each, count in requests for token in each["tokens"][-count:]])
        places = torch.cat([torch.arange(len(each["tokens"]))[-count:] for each, count in requests])
        with set_current_vllm_config(self.vllm_config), set_forward_context(None, self.vllm_config):
            hidden = self.model(tokens, places, None, None)
            rows = self.model.compute_logits(hidden).float().log_softmax(-1).split(list(self.step.values()))
        last = torch.stack([each[-1] for each in rows])
        for name, (request, count), own in zip(self.step, requests, rows, strict=True):
            if count > 1 and request["asked"].prompt_logprobs is not None:
                self.output.prompt_logprobs_dict[name] = picked(own[:-1], torch.tensor(request["tokens"][1:]))
            request["tokens"].append(int(own[-1].argmax()))
        self.output.sampled_token_ids = last.argmax(1, keepdim=True).tolist()
        self.output.logprobs = picked(last, last.argmax(1)).tolists()
        return None

    def sample_tokens(self, _):
        return self.output

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        return {}

    get_kv_cache_spec = get_kv_cache_layer_configs  # in older releases

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def nothing(self, *_, **__):
        pass

    initialize_from_config = reset_encoder_cache = get_kv_connector_handshake_metadata = nothing


def rows_of(names):
    by_name = {"req_id_to_index": {name: at for at, name in enumerate(names)}}
    return {"req_ids": names} | (by_name if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__ else {})


def picked(rows, tokens):
    return LogprobsTensors(tokens[:, None].int(), rows.gather(1, tokens[:, None]), torch.ones(len(tokens), dtype=int))


def install(monkeypatch, worker="tests.dispatch.integrations.vllm.vllm_served_on_cpu.Worker"):
    def configure(config):
        config.parallel_config.worker_cls = worker

    monkeypatch.setattr(vllm_on_cpu.StandInPlatform, "check_and_update_config", staticmethod(configure))


if __name__ in ("__main__", "__mp_main__"):  # the server, and the processes that it spawns
    install(pytest.MonkeyPatch())
    stand_in.install(pytest.MonkeyPatch())
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
