"""The chief's side of a team: it sends its followers rows to read, functions to run and variables."""

import functools
import itertools
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
import tensorflow as tf

from orchestrator.compat.tensorflow_cluster import abort_collectives, raise_graph_error
from orchestrator.engine.sharding.team import Reader, Shares
from orchestrator.engine.workers.follower import Failure
from orchestrator.engine.workers.portable import PortableFunction, pickled, variable_values
from orchestrator.engine.workers.watch import Watch
from orchestrator.errors import RunFailed
from orchestrator.runtime.devices.memory import is_out_of_memory
from orchestrator.runtime.stacks import is_users_file
from orchestrator.terminal import byte_size, note

# What a collective raises when it is another worker that has the trouble.
_OF_OTHERS = (tf.errors.ABORTED, tf.errors.CANCELLED, tf.errors.DEADLINE_EXCEEDED, tf.errors.UNAVAILABLE)
_ANSWER_S = 5
_MESSAGE_BYTES = 32 << 20


class RayTeam:
    """A `Team` on Ray. `joining` has each follower's call of `join`."""

    def __init__(
        self, followers: Mapping[int, Any], watch: Watch, joining: Mapping[int, Any], shards: int | None
    ) -> None:
        self.size = len(followers) + 1
        self.shards = shards or self.size
        self.adds_in_order = bool(shards)
        self._followers = followers
        self._watch = watch
        self._tickets = itertools.count(1)
        # Held, so that the ids under which the followers know them stay theirs.
        self._readers: dict[int, Reader] = {}
        self._functions: dict[int, tuple[Any, str]] = {}
        self._sending = threading.Lock()
        self._has_noted_copying = False
        self.hardware: Sequence[str] = list(self._answers(joining).values())

    def read(self, reader: Reader, request: Any) -> Shares:
        with self._sending:
            if id(reader) not in self._readers:
                self._send_reader(reader)
        ticket = next(self._tickets)
        calls = self._start("read", id(reader), ticket, request, group="input")
        with self._watch.during(calls) as work:
            own = reader.read(request, 0, self.size)
            work.is_chief_done = True
            answers = self._answers(calls)
        return Shares(own or {}, ticket, [rank for rank, has_share in answers.items() if has_share])

    def send_variables(self, function: Any) -> None:
        values: dict[int, np.ndarray] = {}
        size = 0
        for key, value in variable_values(function):
            values[key] = value
            size += value.nbytes
            if size > _MESSAGE_BYTES:
                self._send("assign", values)
                values = {}
                size = 0
        self._send("assign", values)
        if id(function) not in self._functions:
            portable = PortableFunction.of(function)
            self._send("keep_function", portable)
            self._functions[id(function)] = function, portable.name

    def call(self, function: Any, shares: Shares, *arguments: np.ndarray) -> list[Any]:
        _, name = self._functions[id(function)]
        calls = {
            rank: self._followers[rank].call.remote(name, shares.ticket, arguments) for rank in shares.ranks
        }
        with self._watch.during(calls) as work:
            try:
                own = function(*tf.nest.map_structure(tf.convert_to_tensor, (shares.own, *arguments)))
            except tf.errors.OpError as error:
                self._raise_cause(error, calls, function)
            work.is_chief_done = True
            answers = self._answers(calls, function)
        return [own, *(tf.nest.pack_sequence_as(own, flat) for flat in answers.values())]

    def forget(self) -> None:
        self._answers(self._start("forget", group="input"))  # behind whatever is still being read
        self._readers.clear()
        self._functions.clear()

    def _send_reader(self, reader: Reader) -> None:
        copied: list[int] = []

        @functools.cache
        def is_shared(file: Path, size: int) -> bool:
            is_seen = all(self._answers(self._start("sees", file, size, group="input")).values())
            if not is_seen:
                copied.append(size)
            return is_seen

        parts = pickled(reader, is_shared)
        if copied and not self._has_noted_copying:
            self._has_noted_copying = True
            note(
                f"Not all workers see the prepared data, so its {byte_size(sum(copied))} are copied to them. "
                "A data.cache_dir that all machines share avoids that."
            )
        self._answers(self._start("keep_reader", id(reader), ray.put(parts), group="input"))
        self._readers[id(reader)] = reader

    def _send(self, method: str, value: Any) -> None:
        self._answers(self._start(method, ray.put(value)))

    def _start(self, method: str, *arguments: Any, group: str | None = None) -> dict[int, Any]:
        """Call a method on every follower, on the thread of its concurrency `group`."""
        calls = {}
        for rank, follower in self._followers.items():
            function = getattr(follower, method)
            if group:
                function = function.options(concurrency_group=group)
            calls[rank] = function.remote(*arguments)
        return calls

    def _answers(self, calls: Mapping[int, Any], function: Any = None) -> dict[int, Any]:
        answers = self._watch.answers(calls)
        for rank, answer in answers.items():
            if isinstance(answer, Failure):
                if answer.code in _OF_OTHERS:
                    self._watch.on_loss(f"worker {rank} lost touch with the others")
                _raise_failure(answer, rank, function)
        return answers

    def _raise_cause(self, error: tf.errors.OpError, calls: Mapping[int, Any], function: Any) -> None:
        """Raise the chief's own error or a follower's, or report the loss of a worker."""
        if error.error_code not in _OF_OTHERS and "[_Derived_]" not in error.message:
            raise error
        abort_collectives()
        ready, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_ANSWER_S)
        answers = self._watch.answers({rank: call for rank, call in calls.items() if call in ready})
        for rank, answer in answers.items():
            if isinstance(answer, Failure) and answer.code not in _OF_OTHERS:
                _raise_failure(answer, rank, function)
        if silent := calls.keys() - answers.keys():
            self._watch.on_loss(f"worker {min(silent)} hangs")
        self._watch.on_loss("the workers lost touch")


def _raise_failure(answer: Failure, rank: int, function: Any) -> None:
    """Raise a follower's error as if it had happened here."""
    if answer.code is None:
        raise (answer.kind or RunFailed)(f"On worker {rank}: {answer.message}") from None
    try:
        raise_graph_error(answer.code, answer.message, function)
    except tf.errors.OpError as error:
        if is_out_of_memory(error):
            raise
        lines = filter(_tells_the_user, error.message.splitlines())
        raise RunFailed(f"On worker {rank}: " + "\n".join(lines)) from None


def _tells_the_user(line: str) -> bool:
    """Tell whether to keep a line of a graph's error. The frames of libraries and the path of nodes go."""
    if frame := re.match(r'\s*File "(.*)", line', line):
        return is_users_file(frame[1])
    return bool(line.strip()) and not line.lstrip().startswith("[[")
