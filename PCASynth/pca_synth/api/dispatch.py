"""Executing an operation: here, in a container or under Slurm, as its `on` argument says."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter

from pca_synth.errors import InputError
from pca_synth.events import emit
from pca_synth.host_paths import to_container_path
from pca_synth.io.files import make_output_directory, to_absolute_path
from pca_synth.io.settings_file import read_overrides, resolve_settings
from pca_synth.jobs import JobDirectory
from pca_synth.nvidia import query_gpus
from pca_synth.operations.base import Operation, PathRole, RemoteOperation, to_path_list
from pca_synth.operations.projects import Learn, Run, Train
from pca_synth.operations.studies import CrossValidateProject, Study
from pca_synth.pipeline.devices import resolve_device
from pca_synth.project.project import Project
from pca_synth.remote import slurm
from pca_synth.remote.containers import ENGINES, Container
from pca_synth.remote.monitoring import create_jobs_directory
from pca_synth.remote.mounts import plan_mounts
from pca_synth.settings import RemoteSettings

Result = TypeVar("Result")


def execute_operation(operation: Operation[Result]) -> Result:
    operation.validate_arguments()
    arguments = operation.get_arguments()
    # Where a job runs does not affect its result, so those settings are not passed on.
    overrides = read_overrides(arguments.get("settings"))
    remote_settings = resolve_settings(overrides).remote
    overrides.pop("remote", None)
    changes: dict[str, Any] = {"settings": overrides} if "settings" in arguments else {}
    if not isinstance(operation, RemoteOperation):
        return operation.load_handler()(replace(operation, **changes))
    target = choose_target(operation, remote_settings) if arguments["on"] == "auto" else arguments["on"]
    operation = replace(operation, **changes | {"on": "local"})
    if target == "local":
        return operation.load_handler()(operation)
    value = (
        _run_on_slurm(operation, remote_settings)
        if target == "slurm"
        else _run_in_container(operation, target, remote_settings, is_gpu_verified=arguments["on"] == "auto")
    )
    return TypeAdapter(get_type_hints(operation.load_handler())["return"]).validate_python(value)


def choose_target(operation: Operation[Any], settings: RemoteSettings) -> str:
    """Local, unless only a container can reach this computer's GPU. Never a cluster, whose time others share."""
    if not _may_use_gpu(operation) or not operation.uses_gpu:
        return "local"
    # Checked first, so that torch can load later, while the first scan is being read.
    if not query_gpus("name"):
        emit("note", "Running on this computer, where nvidia-smi finds no GPU.")
        return "local"
    if resolve_device("auto") == "cuda":
        emit("note", "Running on this computer's GPU.")
        return "local"
    for engine in ENGINES:
        with suppress(InputError):
            if _can_use_gpu(Container.from_engine(engine, settings.image)):
                return engine
    emit("note", "Running on this computer's CPU: torch here cannot use the GPU; `pcasynth doctor` says what to do.")
    return "local"


def _can_use_gpu(container: Container) -> bool:
    if not (container.has_cuda_torch() and query_gpus("name")):
        return False
    if problem := container.find_run_problem(gpu=True):
        emit("warning", f"{container.image} cannot compute on the GPU: {problem}. `pcasynth doctor` says what to do.")
    return not problem


def _requires_gpu(operation: Operation[Any]) -> bool:
    return operation.get_arguments().get("device") == "cuda"


def _may_use_gpu(operation: Operation[Any]) -> bool:
    return _requires_gpu(operation) or (operation.uses_gpu and operation.get_arguments()["device"] == "auto")


def _prepare_paths(
    operation: Operation[Any], translate_path: Callable[[str], str]
) -> tuple[Operation[Any], list[Path], list[Path]]:
    """The operation with the other side's paths, what it reads, and the directories that it writes to."""
    from pca_synth.pipeline.access import open_project

    arguments, paths_by_role, translated = operation.get_arguments(), {role: list[Path]() for role in PathRole}, {}
    for name, role in operation.get_path_roles().items():
        paths = [to_absolute_path(path) for path in to_path_list(arguments[name])]
        paths_by_role[role] += paths
        texts = [translate_path(str(path)) for path in paths]
        translated[name] = texts[0] if len(texts) == 1 else texts or None
    inputs = paths_by_role[PathRole.COHORT] + paths_by_role[PathRole.INPUT]
    if missing := next((path for path in inputs if not path.exists()), None):
        raise InputError(f"{missing} does not exist. Check the path.")
    outputs = paths_by_role[PathRole.OUTPUT] + paths_by_role[PathRole.PROJECT]
    for path in outputs:
        if path in paths_by_role[PathRole.PROJECT] or Project(path).exists:
            inputs += open_project(path).list_reachable_sources()
    for path in paths_by_role[PathRole.OUTPUT]:
        make_output_directory(path, *paths_by_role[PathRole.COHORT])
    return replace(operation, **translated), inputs, outputs


def _run_in_container(operation: Operation[Any], engine: str, settings: RemoteSettings, is_gpu_verified: bool) -> Any:
    container = Container.from_engine(engine, settings.image)
    container.check_image()
    with_gpu = is_gpu_verified or _requires_gpu(operation) or (_may_use_gpu(operation) and _can_use_gpu(container))
    operation, inputs, outputs = _prepare_paths(operation, to_container_path)
    emit("note", f"Running in {engine} ({container.image}), {'with' if with_gpu else 'without'} the GPU.")
    with create_jobs_directory(outputs[0]) as directory:
        job = JobDirectory(directory)
        job.write_request(operation)
        return container.run_job(job, plan_mounts(inputs, outputs), with_gpu)


def _run_on_slurm(operation: Operation[Any], settings: RemoteSettings) -> Any:
    slurm.check_slurm()
    operation, _, outputs = _prepare_paths(operation, str)
    if isinstance(operation, Train):
        operation = _complete_training_request(operation)
    arguments = operation.get_arguments()
    with_gpu = _requires_gpu(operation) or (_may_use_gpu(operation) and slurm.has_gpu_nodes(settings))
    emit("note", f"Running on Slurm, {'with' if with_gpu else 'without'} a GPU.")
    if isinstance(operation, Learn | Run):
        from pca_synth.api.learn import plan_registration_shards

        if shards := plan_registration_shards(operation, settings.slurm_tasks):
            slurm.run_array("Registering", shards, outputs[0], settings, int(_requires_gpu(operation)))
    minutes = arguments.get("minutes") or 0
    if isinstance(operation, Study) and not operation.dry_run:
        # The estimate is for this computer rather than the cluster's, so it gets a margin.
        minutes = (
            2
            * operation.load_handler()(replace(operation, dry_run=True, device="cpu", gpus=None)).expected_seconds
            / 60
        )
    gpu_count = (arguments.get("gpus") or 1) * with_gpu
    if isinstance(operation, CrossValidateProject):
        from pca_synth.studies.validation import plan_fold_tasks

        folds, minutes = plan_fold_tasks(operation)
        if folds:
            slurm.run_array("Cross-validating", folds, outputs[0], settings, gpu_count, minutes)
        # The last job only collects the folds' results.
        operation, gpu_count, minutes = replace(operation, device="cpu"), 0, 0
    return slurm.run_array(operation.get_name(), [operation], outputs[0], settings, gpu_count, minutes)[0]


def _complete_training_request(operation: Train) -> Train:
    request = Project(Path(operation.project)).load_manifest().training_request
    return replace(operation, **asdict(request.override_with(operation.minutes, operation.steps, operation.gpus)))
