"""A tuned Llama in SGLang on the CPU, and checks of its layers."""

import torch
from sglang.srt.managers.scheduler import Scheduler

from tests.dispatch.integrations import checkpoints
from tests.dispatch.integrations.checkpoints import assert_close
from tests.dispatch.integrations.rows import tune
from tests.dispatch.integrations.sglang.sglang_on_cpu import start

FP8_OPS = {"tensor": "fp8_row_fast", "compressed-tensor": "fp8_tensor"}


def tuned_model(folder, form, **options):
    expected = checkpoints.write(folder, form)
    tune(checkpoints.weights_of(form, fp8_op=FP8_OPS.get(form)), "sglang")
    return start(folder, **options), expected


def call(model, name, x):
    if name == "lm_head":
        return model.logits_processor._compute_lm_head(x, model.lm_head, None)
    return model.get_submodule(name)(x)[0]


def check_layers(model, expected, m=5, call=call):
    for name, (weight, bias) in expected.items():
        x = torch.randn(m, weight.shape[1]).to(model.lm_head.weight.dtype)
        assert_close(call(model, name, x), x.float() @ weight.T + bias)


def become_ready():
    scheduler = Scheduler.__new__(Scheduler)
    scheduler.get_init_info()
    return scheduler
