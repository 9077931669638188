"""A server with the routes of `vllm serve` that the bench uses, and no model. `--fault` asks for a fault."""

import argparse
import json
import os
import subprocess
import sys

from aiohttp import web

from tests.tuner.engines.fake_engine import Model

parser = argparse.ArgumentParser()
for flag in ("--host", "--port", "--fault"):
    parser.add_argument(flag)
given, _ = parser.parse_known_args()
model, routes = Model(given.fault), web.RouteTableDef()


@routes.get("/health")
@routes.get("/v1/models")
async def models(_):
    return web.json_response({"data": [{"max_model_len": 512}]})


@routes.post("/collective_rpc")
async def on_workers(request):
    call = await request.json()
    results = model.on_workers(*json.loads(call["args"][0])) if "args" in call else [512]
    return web.json_response({"results": list(map(json.dumps, results))})


@routes.post("/v1/completions")
async def complete(request):
    body = await request.json()
    prompt, tokens = body["prompt"], body["max_tokens"]
    if not body.get("stream"):
        return web.json_response({"choices": [choice(each, tokens) for each in model.score(prompt, tokens)]})
    print("request", prompt, tokens)
    if model.plugin and tokens == 13 and given.fault == "dies":
        os._exit(3)
    await (response := web.StreamResponse()).prepare(request)
    tokens -= tokens == 13 and given.fault == "short"
    for event in [
        *['{"choices":[{"text":""}]}'] * tokens,
        json.dumps({"usage": {"completion_tokens": tokens}}),
        "[DONE]",
    ]:
        await response.write(f"data: {event}\n\n".encode())
    return response


def choice(scored, tokens):
    names, values = zip(*((f"token_id:{token}", value) for token, value in scored[-tokens:]), strict=True)
    places = [{token: {"logprob": value}} for token, value in scored[:-tokens]]
    return {"prompt_logprobs": [None, *places], "logprobs": {"tokens": names, "token_logprobs": values}}


print("worker", subprocess.Popen(["sleep", "600"]).pid)
if model.plugin and given.fault == "full":
    sys.exit("torch.OutOfMemoryError: CUDA out of memory")
(app := web.Application()).add_routes(routes)
web.run_app(app, host=given.host, port=int(given.port), access_log=None)
