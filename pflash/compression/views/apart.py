"""Surveys and reads much text in the side process, if there is one, so that the scorer has Python's lock meanwhile."""

from collections.abc import Callable, Iterable, Sequence
from threading import Thread
from typing import Any, TypeVar

from pflash.compression.closure.reading import reading_of
from pflash.compression.views.layout import Layout
from pflash.compression.views.scene import Scene
from pflash.runtime.side_process import SideProcess

T = TypeVar("T")

MUCH_BYTES = 1 << 16


def side_process() -> SideProcess:
    """With the closure's tables already on their way."""
    side = SideProcess()
    side.start(_read, [Layout(b"Ready.")])
    return side


def apart(scene: Scene, messages: Iterable[int], function: Callable[..., T], *arguments: Any) -> T:
    """`function` works on those messages. The same ones always go to the same process, which keeps their reading."""
    side = _side_for(scene, messages)
    return side.run(scene.models.cancellation, function, *arguments) if side else function(*arguments)


def read_ahead(scene: Scene, messages: Sequence[int]) -> None:
    if tuple(messages) in scene.read_ahead:
        return
    scene.read_ahead.add(tuple(messages))
    layouts = [scene.layout(message) for message in messages]
    if side := _side_for(scene, messages):
        side.start(_read, layouts)
    else:
        Thread(target=_read, args=[layouts], name="closure").start()


def _side_for(scene: Scene, messages: Iterable[int]) -> SideProcess | None:
    is_much = sum(len(scene.chat.messages[message].data) for message in messages) >= MUCH_BYTES
    return scene.models.side if is_much else None


def _read(layouts: Sequence[Layout]) -> None:
    reading_of(layouts)
