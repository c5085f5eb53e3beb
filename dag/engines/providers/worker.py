"""The script of the process in which one provider runs. It imports nothing of Cutline's, so that it starts quickly.

Its argument is the provider's plugin, if it has one. Each connection holds one session, for as long as it is open.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Listener
from typing import Any

import onnxruntime as ort


def _plugin_devices(module: str) -> list[Any]:
    plugin = import_module(module)
    ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]


def _load(
    devices: list[Any],
    model: bytes,
    weights: dict[str, Any],
    threads: int,
    provider: str,
    index: int,
    given: Any,
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    for name in ("force_spinning_stop", "record_ep_graph_assignment_info"):
        options.add_session_config_entry(f"session.{name}", "1")
    values = list(map(ort.OrtValue.ortvalue_from_numpy, weights.values()))
    options.add_external_initializers(list(weights), values)
    if devices:
        options.add_provider_for_devices(devices[index : index + 1], given)
    elif provider in ("CUDAExecutionProvider", "TensorrtExecutionProvider"):
        with suppress(AttributeError):  # ONNX Runtime has this since 1.21
            ort.preload_dlls()  # finds the NVIDIA libraries that pip installed
    built_in = None if devices else [(provider, given | ({"device_id": index} if index else {}))]
    session = ort.InferenceSession(model, options, providers=built_in, enable_fallback=0)
    used = session.get_providers()
    with suppress(AttributeError):  # since 1.24, it also says which providers were given a node
        used = [part.ep_name for part in session.get_provider_graph_assignment_info()]
    if provider not in used:
        raise RuntimeError("it left all of the layers to the CPU")
    return session


def _serve(connection: Connection, devices: list[Any]) -> None:
    """Answers one connection. Its first request loads a session, and later ones get outputs or an error's text."""
    session = None
    with connection, suppress(EOFError, OSError):
        while True:
            request, reply = connection.recv(), list[Any]()
            try:
                if session is None:
                    session = _load(devices, *request)
                else:
                    reply = session.run(*request)
            except Exception as error:  # ONNX Runtime's errors share no base class
                connection.send(str(error))
            else:
                connection.send(reply)
            del request  # it may hold the weights


def _accept(listener: Listener, devices: list[Any]) -> None:
    while True:
        with suppress(EOFError, ConnectionError):  # its parent was interrupted as it connected
            threading.Thread(target=_serve, args=(listener.accept(), devices), daemon=True).start()


def main(plugin: str) -> None:
    """Serves connections until its standard input closes, so that it cannot outlive its parent."""
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a driver prints goes to the log
    ort.set_default_logger_severity(3)
    devices = _plugin_devices(plugin) if plugin else []
    providers = [device.ep_name for device in devices] if plugin else ort.get_available_providers()
    with Listener(authkey=sys.stdin.readline().strip().encode(), backlog=16) as listener:
        print(json.dumps([listener.address, providers]), file=to_parent, flush=True)
        threading.Thread(target=_accept, args=(listener, devices), daemon=True).start()
        sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
