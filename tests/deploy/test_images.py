"""What the images and the Kubernetes example would run, on loopback and with no container."""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.builders import row, table
from tests.serving import bearer, running_server
from tuning_tables import merge_table
from tuning_tables.files import user_tables_dir

ROOT = Path(__file__).parents[2]
OBJECTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))


def instructions(image, name):
    text = (ROOT / f"deploy/{image}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (?:--mount=\S+)?\s*(.*)", text, re.M)


def pod(kind):
    spec = next(each for each in OBJECTS if each["kind"] == kind)["spec"]
    return spec.get("jobTemplate", {}).get("spec", spec)["template"]


def variables(container):
    """A secret's value is its key."""
    return {each["name"]: each.get("value") or each["valueFrom"]["secretKeyRef"]["key"] for each in container["env"]}


def test_the_images_name_only_files_that_exist():
    commands = " ".join(instructions("server", "RUN") + instructions("vllm", "RUN"))
    (package,) = re.findall(r"PACKAGE=(\S+)", " ".join(instructions("vllm", "ARG")))
    named = re.findall(r'/source/([^\s"]+)', commands.replace("${PACKAGE}", package))
    assert [(ROOT / name).exists() for name in named] == [True] * 3


def test_the_vllm_image_builds_its_kernels_with_no_card(install, tmp_path):
    merge_table(table(row(n=64, rivals_us={"vllm": 20.0})), user_tables_dir())
    settings = {"DEVICE": "h100", "TABLES": "mine", "DISPATCH_CACHE_DIR": str(tmp_path)}
    settings["PATH"] = f"{install('deploy/runtime')}:{os.environ['PATH']}"
    command = instructions("vllm", "RUN")[-1].replace("/source", str(ROOT))
    printed = [subprocess.check_output(command, shell=True, env=os.environ | settings, cwd=tmp_path) for _ in range(2)]
    assert printed == [b"2 kernels for h100-sxm, %d of them new\n" % new for new in (2, 0)]  # one is for fusion


@pytest.mark.parametrize("described", OBJECTS, ids=lambda each: f"{each['kind']}/{each['metadata']['name']}")
def test_kubernetes_would_accept_each_object(described):
    kubernetes_validate.validate(described, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(described | {"spec": described["spec"] | {"slip": 1}}, "1.32", strict=True)


@pytest.mark.parametrize("kind", ["StatefulSet", "Deployment", "CronJob"])
def test_each_container_has_a_memory_limit(kind):
    assert all(each["resources"]["limits"]["memory"] for each in pod(kind)["spec"]["containers"])


def test_each_service_selects_the_pod_that_its_clients_expect():
    selectors = {each["metadata"]["name"]: each["spec"]["selector"] for each in OBJECTS if each["kind"] == "Service"}
    database = httpx.URL(variables(pod("Deployment")["spec"]["containers"][0])["TUNER_DATABASE"])
    server = httpx.URL(pod("CronJob")["spec"]["containers"][0]["command"][3])
    assert selectors[database.host] == pod("StatefulSet")["metadata"]["labels"]
    assert selectors[server.host] == pod("Deployment")["metadata"]["labels"]
    assert [str(server.port)] == instructions("server", "EXPOSE")


def test_the_server_passes_its_probes_and_the_job_tunes_its_misses(
    install, server_requirements, postgres, tmp_path, cli, monkeypatch
):
    """The server has only its image's packages. With no card the job replays, so the server must allow that."""
    (container,), (job,) = (pod(kind)["spec"]["containers"] for kind in ("Deployment", "CronJob"))
    name, *arguments = json.loads(instructions("server", "ENTRYPOINT")[0])
    program = [install(".", server_requirements) / name, *arguments]
    settings = variables(container) | {"TUNER_DATABASE": postgres}
    with (
        running_server(tmp_path, "--allow-replayed", program=program, **settings) as server,
        httpx.Client(base_url=server.url, headers=bearer("host-token"), timeout=60) as client,
    ):
        paths = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "readiness", "liveness")]
        paths += ["/", "/tables/h100-sxm/llama_8b_bf16", "/estimate?model=llama-8b-fp8", "/metrics", "/docs"]
        for path in [*paths, "/v1/tables/h100-sxm/llama_8b_bf16?format=parquet"]:
            client.get(path).raise_for_status()
        for name, value in (variables(job) | {"CUDA_VISIBLE_DEVICES": ""}).items():
            monkeypatch.setenv(name, value)
        for device in ("h100", "h200"):
            cli("rollback", "llama_8b_fp8", "--device", device, "--withdraw", "--server", server.url)
        miss = {"device": "h100-sxm", "op": "fp8_row", "m": 16, "n": 4096, "k": 4096}
        client.post("/v1/misses", json={"misses": [miss]}).raise_for_status()

        tuned = cli(*(server.url if word.startswith("http") else word for word in job["command"][1:]))
        assert tuned.status == 0, tuned.err
        answers = [client.get("/v1/lookup", params=miss | {"channel": each}) for each in ("stable", "canary")]
        assert [answer.json()["table"] for answer in answers] == [None, "misses"]
