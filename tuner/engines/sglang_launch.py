"""SGLang's own command line, with schedulers that also run the bench's tasks: `python -m THIS_MODULE serve FLAGS`.

SGLang's server has no route for calling its workers. So a task travels as the name of a setting in
/set_internal_state, and each worker answers in a file.
"""

import json
import os
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from tuning_tables.files import naming

ANSWERS_VARIABLE = "TUNER_ANSWERS"
TASK_PREFIX = "tuner task "


def run_task(scheduler: Any, task: str, *arguments: Any) -> Any:
    """Run one of `worker_tasks.TASKS` on a scheduler's model."""
    from . import worker_tasks
    from .sglang import replace_dummy_weights

    runner = scheduler.tp_worker.model_runner
    if task == "fill_randomly":
        return replace_dummy_weights(runner)
    return worker_tasks.run_task(runner.model, task, *arguments)


def leave_answer(folder: str, answer: Any) -> None:
    import torch

    with naming(path := Path(folder, f"{torch.distributed.get_rank():06}")):
        path.write_text(json.dumps(answer))


def take_answers(folder: Path) -> list[Any]:
    """Return the workers' answers in the order of their ranks, and remove their files."""
    paths = sorted(folder.iterdir())
    answers = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return answers


def accept_tasks(scheduler_class: Any) -> None:
    import torch
    from sglang.srt.managers.io_struct import SetInternalStateReqOutput

    set_state = scheduler_class.set_internal_state

    def run_task_or_set_state(scheduler: Any, request: Any) -> Any:
        if not (name := next(iter(request.server_args), "")).startswith(TASK_PREFIX):
            return set_state(scheduler, request)
        succeeded = True
        try:
            leave_answer(os.environ[ANSWERS_VARIABLE], run_task(scheduler, *json.loads(name.removeprefix(TASK_PREFIX))))
        except Exception:  # it must not end the scheduler's loop
            traceback.print_exc()
            succeeded = False
        torch.distributed.barrier(group=scheduler.tp_group.cpu_group)  # only the first rank replies
        return SetInternalStateReqOutput(updated=succeeded)

    scheduler_class.set_internal_state = run_task_or_set_state


def run_scheduler(*arguments: Any, **options: Any) -> None:
    from sglang.srt.managers import scheduler

    accept_tasks(scheduler.Scheduler)
    scheduler.run_scheduler_process(*arguments, **options)


def main() -> None:
    from sglang.cli.main import main as sglang_main
    from sglang.srt.plugins import load_plugins

    load_plugins()  # as `sglang serve` does, before it imports the server
    from sglang.srt.entrypoints import http_server

    http_server.launch_server = partial(http_server.launch_server, run_scheduler_process_func=run_scheduler)
    sglang_main()


if __name__ == "__main__":
    main()
