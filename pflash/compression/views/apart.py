"""Surveys and reads much text in side processes, if there are any, so that the scorer has Python's lock meanwhile."""

from collections.abc import Callable, Iterable, Sequence
from threading import Thread
from typing import Any, TypeVar

from pflash.compression.closure.reading import reading_of
from pflash.compression.views.layout import Layout
from pflash.compression.views.scene import Scene
from pflash.runtime.side_process import SideProcess

T = TypeVar("T")

MUCH_BYTES = 1 << 16
READER, SURVEYOR = range(2)


def side_processes() -> tuple[SideProcess, SideProcess]:
    """One reads, and has the closure's tables on their way. One surveys, since both in turn outlast the scorer."""
    reader = SideProcess()
    reader.start(_read, [Layout(b"Ready.")])
    return reader, SideProcess()


def apart(scene: Scene, messages: Iterable[int], function: Callable[..., T], *arguments: Any, side: int = READER) -> T:
    """`function` works on those messages. The same ones always go to the same process, which keeps their reading."""
    sides = _sides_for(scene, messages)
    return sides[side].run(scene.models.cancellation, function, *arguments) if sides else function(*arguments)


def read_ahead(scene: Scene, messages: Sequence[int]) -> None:
    if tuple(messages) in scene.read_ahead:
        return
    scene.read_ahead.add(tuple(messages))
    layouts = [scene.layout(message) for message in messages]
    if sides := _sides_for(scene, messages):
        sides[READER].start(_read, layouts)
    else:
        Thread(target=_read, args=[layouts], name="closure").start()


def _sides_for(scene: Scene, messages: Iterable[int]) -> Sequence[SideProcess]:
    is_much = sum(len(scene.chat.messages[message].data) for message in messages) >= MUCH_BYTES
    return scene.models.sides if is_much else ()


def _read(layouts: Sequence[Layout]) -> None:
    reading_of(layouts)
