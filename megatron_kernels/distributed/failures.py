"""Ends every rank, with the cause, when one fails alone. The others would wait for it forever.

They may be inside a collective, so the news goes through the job's store, which a thread watches.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from megatron_kernels import messages, torch_private
from megatron_kernels.errors import MegatronKernelsError

_PAUSE = 0.5  # seconds between two looks at the store
_PATIENCE = 10  # seconds for the other ranks to fail too, and again for them to hear of it


class LoneFailure(MegatronKernelsError):
    """This rank failed and others did not. They have been ended."""


@contextlib.contextmanager
def ending_together(name: str, errors: type[Exception], status: int) -> Iterator[None]:
    """If the block raises one of `errors` on some ranks only, the others exit with `status`.

    If it does on all, each just raises. Every rank must enter it, under a name not used before.
    """
    key = f"megatron-kernels/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}"
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(key, done, status), daemon=True)
    watcher.start()
    try:
        yield
    except errors as error:
        done.set()
        store = _store()
        if store is None or _all_arrive(store, f"{key}/failed"):
            raise
        cause = error if isinstance(error, MegatronKernelsError) else repr(error)
        text = f"rank {dist.get_rank()} on {socket.gethostname()} failed: {cause}"
        store.set(f"{key}/cause", text)
        store.add(f"{key}/alarms", 1)
        _all_arrive(store, f"{key}/heard")
        raise LoneFailure(text) from error
    finally:
        done.set()
        watcher.join(_PAUSE)  # so that Python does not exit under its feet


def _store() -> Any:
    has_peers = dist.is_initialized() and dist.get_world_size() > 1
    return torch_private.default_store() if has_peers and torch_private.default_store else None


def _all_arrive(store: Any, key: str) -> bool:
    deadline = time.monotonic() + _PATIENCE
    with contextlib.suppress(RuntimeError):  # the rank that holds the store has left already
        store.add(key, 1)
        while store.add(key, 0) < dist.get_world_size():
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE / 10)
    return True


def _watch(key: str, done: threading.Event, status: int) -> None:
    store = None
    with contextlib.suppress(RuntimeError):  # likewise
        while not done.wait(_PAUSE):
            if store is None:
                # A connection of its own, where torch can: the rank may be waiting on the first.
                store = _store()
                store = store.clone() if hasattr(store, "clone") else store
            if store is not None and store.add(f"{key}/alarms", 0):
                messages.say(f"megatron-kernels: error: {store.get(f'{key}/cause').decode()}\n")
                _all_arrive(store, f"{key}/heard")
                os._exit(status)
