"""Running a file of tests in another Python, such as an engine's, and reading the outcome of each case."""

import os
import subprocess
from xml.etree import ElementTree

LOOPBACK_ONLY = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
WHOLE_FILE = "the whole file"
"""The name under which a run fails if no case explains it, as when it crashed or collected nothing."""


def run_cases(python, path, folder):
    """Return the outcome ("passed", "failed" or "skipped") and its details, by the name of each case in the file."""
    folder.mkdir()
    report = folder / "junit.xml"
    options = ["-q", "--tb=short", f"--basetemp={folder / 'tmp'}", f"--junitxml={report}", "-o", "junit_logging=all"]
    command, environment = [python, "-m", "pytest", *options, path], os.environ | LOOPBACK_ONLY | CPU_ONLY
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    cases = {}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        if case.find("failure") is not None or case.find("error") is not None:
            cases[case.get("name")] = "failed", "\n".join((part.text or "")[-4000:] for part in case)
        elif (skipped := case.find("skipped")) is not None:
            cases.setdefault(case.get("name"), ("skipped", skipped.get("message")))
        else:
            cases.setdefault(case.get("name"), ("passed", ""))
    if not cases or (ran.returncode and all(outcome != "failed" for outcome, _ in cases.values())):
        cases[WHOLE_FILE] = "failed", f"pytest exited with {ran.returncode}:\n{(ran.stdout + ran.stderr)[-8000:]}"
    return cases
