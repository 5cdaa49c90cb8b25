"""Predicts the next events of a training step from the steps before it. Plain data."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

Event = TypeVar("Event", bound=Hashable)

# Inference never ends a step, so the record has to stop growing somewhere.
_LONGEST_STEP = 200_000


class ExecutionOrder(Generic[Event]):
    """Expects a step to repeat the last one. Once it differs, what last followed each event."""

    def __init__(self, guess: Sequence[Event] = ()) -> None:
        self._last_step = list(guess)
        self._step: list[Event] = []
        self._on_track = True
        self._previous: Event | None = None
        self._successor: dict[Event | None, Event] = {}
        self.learn(guess)

    def learn(self, events: Sequence[Event]) -> None:
        self._successor.update(itertools.pairwise(events))

    def ahead(self) -> Iterator[Event]:
        """The expected events, possibly without end."""
        event = self._previous
        if self._on_track:
            for position in range(len(self._step), len(self._last_step)):
                event = self._last_step[position]
                yield event
        while (event := self._successor.get(event)) is not None:
            yield event

    def observe(self, event: Event) -> None:
        position = len(self._step)
        self._on_track &= self._last_step[position : position + 1] == [event]
        if position < _LONGEST_STEP:
            self._step.append(event)
        self._successor[self._previous] = event
        self._previous = event

    def end_step(self) -> None:
        if self._step:
            self._last_step, self._step, self._on_track = self._step, [], True
