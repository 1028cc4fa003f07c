"""How the ranks of a group agree: each sends a message to the first, which replies to each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import MeshpassError
from .connections import Message, connections_of
from .launch import GRACE_SECONDS, Process, timeout_message

Replies = Callable[[int], Message]  # by position in the group
Decide = Callable[[list[Message]], Replies]


class Peers:
    """No wait for another rank lasts longer than `timeout` seconds."""

    def __init__(self, process: Process, timeout: float) -> None:
        self.process, self.timeout = process, timeout
        self._connections = connections_of(process)
        if process.ranks > 1:
            try:
                self._connections.listen(timeout)
            except OSError as error:
                raise MeshpassError(f"cannot listen at the address that the launcher gave: {error}") from error

    def gather_and_reply(
        self, call: str, message: Message, decide: Decide, group: Sequence[int] | None = None
    ) -> Message:
        """The group's first rank decides on everyone's message, and each gets its reply, or the same error.

        `call` says what the ranks are doing. They must agree on it. Without a group, all ranks take part.
        """
        if self._connections.lost is not None:
            raise MeshpassError(self._connections.lost)
        first, *others = group or range(self.process.ranks)
        if self.process.rank != first:
            return self._ask(first, call, message)
        try:
            replies = decide([message, *self._gather(others, call)])
        except Exception as error:
            text = str(error) if isinstance(error, MeshpassError) else f"rank {first} failed in {call}: {error!r}"
            for rank in others:
                with suppress(OSError):  # some may be gone
                    self._connections.to(rank, GRACE_SECONDS).send(Message({"error": text}), GRACE_SECONDS)
            raise
        for position, rank in enumerate(others, start=1):
            with self._waiting_for(rank, call):
                self._connections.to(rank, self.timeout).send(replies(position), self.timeout)
        return replies(0)

    def attempt_together(
        self, call: str, action: Callable[[], Any], conclude: Callable[[list[Any]], None] = lambda _: None
    ) -> None:
        """Every rank acts, and rank 0 concludes from their JSON results. If any fails, all raise its error."""

        def decide(messages: list[Message]) -> Replies:
            for message in messages:
                if "failure" in message.header:
                    raise MeshpassError(message.header["failure"])
            conclude([message.header["result"] for message in messages])
            return lambda _: Message()

        try:
            report = {"result": action()}
        except MeshpassError as error:
            report = {"failure": str(error)}
        self.gather_and_reply(call, Message(report), decide)

    def _ask(self, first: int, call: str, message: Message) -> Message:
        with self._waiting_for(first, call):
            connection = self._connections.to(first, self.timeout)
            connection.send(Message({**message.header, "call": call}, message.arrays), self.timeout)
            # If the first rank is waiting too, it knows better for whom.
            reply = connection.receive(self.timeout + GRACE_SECONDS)
        if "error" in reply.header:
            raise MeshpassError(reply.header["error"])
        return reply

    def _gather(self, ranks: Sequence[int], call: str) -> list[Message]:
        messages = []
        for rank in ranks:
            with self._waiting_for(rank, call):
                messages.append(self._connections.to(rank, self.timeout).receive(self.timeout))
        for rank, message in zip(ranks, messages):
            if (theirs := message.header["call"]) != call:
                raise MeshpassError(
                    f"rank {self.process.rank} called {call} and rank {rank} {theirs}. Make the same calls on each"
                )
        return messages

    @contextmanager
    def _waiting_for(self, rank: int, call: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            own = self.process.rank
            late = timeout_message(own, self.timeout, f"rank {rank} in {call}")
            gone = f"rank {own} waited for rank {rank} in {call}, and that rank has stopped. See its log"
            self._connections.lost = late if isinstance(error, TimeoutError) else gone
            raise MeshpassError(self._connections.lost) from error
