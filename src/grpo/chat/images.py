"""The images in one episode's messages: its row's, and those that its tools or agent add."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from grpo.data.images import checked
from grpo.errors import ImageError, UserError
from grpo.records import ImageRef, Messages, Row, images_of

if TYPE_CHECKING:
    from grpo.models.processor import Processor


class EpisodeImages:
    def __init__(self, row: Row, processor: "Processor | None", why_none: str) -> None:
        """`why_none` says why there is no processor, and the fix."""
        self._row, self._processor, self._why_none = row, processor, why_none
        self._by_file: dict[bytes, ImageRef] = {}
        self.saw_the_rows = False

    @property
    def added(self) -> tuple[ImageRef, ...]:
        found = dict.fromkeys(self._by_file.values())
        return tuple(image for image in found if image not in self._row.images)

    def checked(self, messages: Messages) -> Messages:
        """Each image part gets an `ImageRef`, for a file's bytes or for the row's next image."""
        own = iter(self._row.images)

        def filled(part: dict[str, Any]) -> dict[str, Any]:
            if part["type"] != "image":
                return part
            image = self._read(part["image"]) if "image" in part else next(own)
            self.saw_the_rows |= image in self._row.images
            return {"type": "image", "image": image}

        return _with_parts(messages, filled)

    def as_in_the_row(self, messages: Messages) -> Messages:
        """With bare parts again for the row's images."""

        def bare(part: dict[str, Any]) -> dict[str, Any]:
            return {"type": "image"} if part.get("image") in self._row.images else part

        return _with_parts(messages, bare)

    def _read(self, file: bytes) -> ImageRef:
        where = f"At {self._row.source}, an image in the episode"
        if self._processor is None:
            raise ImageError(f"{where} cannot be shown to the model. {self._why_none}")
        if file not in self._by_file:
            try:
                self._by_file[file] = self._processor.known(*checked([(file, where)]))
            except UserError as error:
                raise ImageError(str(error)) from None
        return self._by_file[file]


def _with_parts(messages: Messages, changed: Callable[[dict[str, Any]], Any]) -> Messages:
    return [
        m | {"content": list(map(changed, m["content"]))} if images_of([m]) else m for m in messages
    ]
