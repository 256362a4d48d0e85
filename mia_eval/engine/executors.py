"""Where work units run: in this process, or on Ray."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from threading import Lock
from typing import Any
from unittest.mock import patch

from mia_eval.contracts.attacks import PublicImages
from mia_eval.contracts.registry import package_hashes
from mia_eval.engine.store import timed
from mia_eval.engine.work import Ground, Job
from mia_eval.support.errors import InputError, gist
from mia_eval.support.heap import holding_memory
from mia_eval.support.host import Host
from mia_eval.support.precision import true_float32
from mia_eval.support.resume import Resume
from mia_eval.support.tensors import Tensors

_RETRIES, _MOST_WAITING = 3, 256


class Executor:
    """Runs each unit here, in turn."""

    def map[T](self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Make calls that spend their time in `perform`."""
        return [call() for call in calls]

    def perform(self, ground: Ground, job: Job, seed: int, resume: Resume) -> Tensors:
        return timed(partial(ground.perform, job, resume), seed)


class _OnRay(Executor):
    """A worker is sent all that it needs, and the driver stores what comes back. A lost unit starts over."""

    def __init__(self, ray: Any, host: Host) -> None:
        self._ray, self._lock = ray, Lock()
        self._task = ray.remote(num_cpus=1, num_gpus=int(host.device.type == "cuda"), max_retries=_RETRIES)(_on_worker)
        self._sent: dict[object, tuple[Any, object]] = {}

    def map[T](self, calls: Sequence[Callable[[], T]]) -> list[T]:
        pool = ThreadPoolExecutor(_MOST_WAITING)
        try:
            return list(pool.map(lambda call: call(), calls))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def perform(self, ground: Ground, job: Job, seed: int, resume: Resume) -> Tensors:
        public = ground.public
        parts = [
            self._put(id(ground), ground, lambda: replace(ground, public=None)),
            public and self._put((id(public.images), public.preprocessing), public, partial(_packed, public)),
        ]
        try:
            return self._ray.get(self._task.remote(*parts, job, seed, package_hashes(job.task)))
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def _put(self, key: object, owner: object, contents: Callable[[], object]) -> Any:
        """Send something once. Its `owner` is kept, so that no other object takes that identity."""
        with self._lock:
            if key not in self._sent:
                try:
                    self._sent[key] = self._ray.put(contents()), owner
                except (TypeError, RuntimeError) as error:
                    raise InputError(
                        f"The model or the prior cannot be sent to Ray's workers: {gist(error)}",
                        "Give its state dict, or leave --ray out.",
                    ) from None
            return self._sent[key][0]


def _packed(public: PublicImages) -> PublicImages:
    """With the files' contents in place of their paths."""
    photos = [replace(photo, read=partial(bytes, photo.read())) for photo in public.images.photos]
    return replace(public, images=replace(public.images, photos=photos))


def _on_worker(ground: Ground, public: PublicImages | None, job: Job, seed: int, sources: dict[str, str]) -> Tensors:
    if any(own != sources.get(name) for name, own in package_hashes(job.task).items()):
        raise InputError(
            "A Ray worker has other code than this machine.", "Install the same mia-eval and plugins on all."
        )
    with true_float32(), holding_memory():
        return Executor().perform(replace(ground, public=public), job, seed, Resume())


@contextmanager
def _confined() -> Iterator[None]:
    """Keeps a local Ray to this machine.

    On Linux it would listen on the network. Its dashboard's process asks cloud providers' metadata addresses where it
    is, even with the dashboard and the usage statistics off, and no option stops that.
    """
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch.dict(os.environ, RAY_worker_niceness="0"),  # or any other busy program starves the workers
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def executor(address: str | None, host: Host) -> Iterator[Executor]:
    """`local` starts Ray on this machine, with a worker for each GPU, or else for each core."""
    if address is None:
        yield Executor()
        return
    if not find_spec("ray"):
        raise InputError("--ray needs Ray, which is not installed.", 'In a clone, run: pip install ".[ray]"')
    if host.device.index or host.device.type not in ("cpu", "cuda"):
        raise InputError(f"Ray's workers cannot be given the device {host.device}.", "Give --device cpu or cuda.")
    import ray

    joins = not ray.is_initialized()  # a caller's own connection is used, and left open
    if joins:
        try:
            with _confined() if address == "local" else nullcontext():
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            cure = "Give the head node's HOST:PORT, or `local` for this machine."
            raise InputError(f"No Ray cluster answers at {address}: {gist(error)}", cure) from None
    try:
        if host.device.type == "cuda" and not ray.cluster_resources().get("GPU"):
            raise InputError("The Ray cluster has no GPU.", "Add one, or give --device cpu.")
        yield _OnRay(ray, host)
    finally:
        if joins:
            ray.shutdown()
