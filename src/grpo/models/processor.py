"""A vision-language model's processor: from a prompt with images to tokens and pixel tensors.

In a prompt's ids, each placeholder token is replaced by its image's key, a negative number. So
contexts with other images differ wherever ids are compared, and share no node past them. A
placeholder that the model samples keeps its own id, and is read as any other token.
"""

import copy
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoProcessor, PreTrainedTokenizerBase

from grpo.data.images import pixels
from grpo.errors import UserError, describe
from grpo.models import hub
from grpo.models.hub import IMAGE_CONFIG, PROCESSOR_CONFIG, PROCESSOR_TEMPLATE
from grpo.records import ImageRef, TokenIds

# The tokens depend only on an image's size, so a blank one gives them, with the least work.
LAYOUT_ONLY = {"do_rescale": False, "do_normalize": False, "resample": 0}
NOT_OPTIONS = "return_tensors", "data_format", "input_data_format", "device", "return_row_col_info"
TOKEN_TABLES = "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"
CONFIG_FILES = PROCESSOR_CONFIG, IMAGE_CONFIG


def load_processor(source: hub.Source, config: Any) -> Any:
    """An adapter without processor files of its own uses its base model's."""
    source = source if source.has(*CONFIG_FILES) else source.base()
    if not source.has(*CONFIG_FILES):
        raise UserError(
            f"{source.name} has no {IMAGE_CONFIG}, which images need. Save the model's "
            "processor there or, in Python, pass it as tokenizer=."
        )
    with source.loading():
        kind: Any = PROCESSOR_MAPPING.get(type(config), None)
        video = kind and inspect.signature(kind.__init__).parameters.get("video_processor")
        if not video or video.default is not None:
            return AutoProcessor.from_pretrained(source.name, **source.options)
        # Without its optional part for videos, which needs torchvision.
        parts = [part for part in kind.get_attributes() if part != video.name]
        kind = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
        return kind.from_pretrained(source.name, **source.options)


class Processor:
    def __init__(
        self, own: Any, tokenizer: PreTrainedTokenizerBase, config: Any, options: Mapping[str, Any]
    ) -> None:
        """`own` is transformers' processor, `config` the model's, and `options` the user's."""
        self._own, self._given, self._options = copy.copy(own), own, dict(options)
        self._own.tokenizer = self._tokenizer = tokenizer
        self._own.image_processor = _with_options(own.image_processor, options)
        mark = getattr(own, "image_token", None)
        placeholder = getattr(config, "image_token_id", None)
        marks = tokenizer.encode(str(mark), add_special_tokens=False)
        if placeholder is None or mark is None or len(marks) != 1:
            raise UserError(
                f"{type(own).__name__} has no single token that stands for an image, so this model "
                "cannot be trained on images. Use its own tokenizer, or another --model."
            )
        self.mark, self._mark_id, self.placeholder = str(mark), marks[0], int(placeholder)
        self.images = WeakValueDictionary[int, ImageRef]()  # by key, while rows or episodes last
        self._prompts: dict[TokenIds, tuple[str, bool, tuple[ImageRef, ...]]] = {}
        self._layouts: dict[tuple[int, int], list[int]] = {}  # by an image's size
        self._splices: dict[int, bool] = {}  # by the count of images: whether layouts suffice

    def known(self, image: ImageRef) -> ImageRef:
        """An equal image, which its key finds for as long as the caller holds it."""
        return self.images.setdefault(image.key, image)

    def encode_prompt(
        self, text: str, add_special: bool, images: Sequence[ImageRef], row: str
    ) -> TokenIds:
        """As `encode`, for a row, whose images stay known."""
        images = tuple(map(self.known, images))
        ids = self.encode(text, add_special, images, row)
        self._prompts[ids] = text, add_special, images
        return ids

    def encode(
        self, text: str, add_special: bool, images: Sequence[ImageRef], row: str
    ) -> TokenIds:
        """The ids of a text that has a mark for each image."""
        if (marks := text.count(self.mark)) != len(images):
            raise UserError(
                f"{row} has {len(images)} image{'s' * (len(images) != 1)}, and as the model "
                f"reads its prompt, {self.mark} stands there {marks} times. Check that the chat "
                "template shows images, and that the text does not spell that token."
            )
        try:
            layouts = [self._layout(image) for image in images]
            ids = np.array(self._ids(text, add_special, images, layouts))
        except Exception as error:  # each processor has its own limits
            raise UserError(
                f"{row}: the processor refuses its image: {describe(error).rstrip('.'):.300}. "
                "Check processor_kwargs, and the image's shape."
            ) from None
        indices = np.flatnonzero(ids == self.placeholder)
        counts = [layout.count(self.placeholder) for layout in layouts]
        # Some models give an image fewer tokens beside others. They take the plain path.
        cuts = np.cumsum(counts)[:-1] if sum(counts) == len(indices) else len(images)
        keys: list[int] = ids.tolist()
        for image, own in zip(images, np.array_split(indices, cuts), strict=True):
            if not len(own):
                raise UserError(f"{row}: the model's processor gives its image no tokens.")
            for index in own:
                keys[index] = image.key
        return tuple(keys)

    def images_in(self, context: TokenIds) -> tuple[ImageRef, ...]:
        if context in self._prompts:
            return self._prompts[context][2]
        keys, images = [token for token in context if token < 0], []
        while keys:
            images.append(image := self.images[keys[0]])
            del keys[: self._layout(image).count(self.placeholder)]
        return tuple(images)

    def inputs(self, context: TokenIds) -> dict[str, Tensor]:
        """All that the model's own `forward` takes for this context, as a batch of one."""
        if context not in self._prompts:
            return self._inputs_by_ids(context)
        text, add_special, images = self._prompts[context]
        found = self._call(text, add_special, list(map(pixels, images)))
        if found["input_ids"][0].tolist() != [self.placeholder if t < 0 else t for t in context]:
            raise UserError(
                f"{images[0].where} gets other tokens than a blank image of its size, so this "
                "model's processor cannot be used. Use another --model."
            )
        return found

    def _inputs_by_ids(self, context: TokenIds) -> dict[str, Tensor]:
        """An episode's replies keep their sampled ids, which its text might not give again."""
        found, ids = self.inputs_alone(self.images_in(context)), torch.tensor([context])
        at_images = found["input_ids"] == self.placeholder
        if at_images.sum() != (ids < 0).sum():
            raise UserError(
                "This model's processor gives an image other tokens beside other images, so an "
                "episode cannot add any. Use another --model."
            )
        for name in found.keys() & TOKEN_TABLES:
            text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}.get(name, 0 * ids)
            found[name] = text.masked_scatter(ids < 0, found[name][at_images].long())
        return found

    def inputs_alone(self, images: Sequence[ImageRef]) -> dict[str, Tensor]:
        """The same for these images, with no text."""
        return self._call(",".join([self.mark] * len(images)), False, list(map(pixels, images)))

    def files(self, published: Mapping[str, bytes]) -> dict[str, bytes]:
        """With the user's options in them, so that a saved model sees as it was trained to."""
        files = dict(published)
        if not files.keys() & CONFIG_FILES:  # it came as an object
            with TemporaryDirectory() as folder:
                self._given.save_pretrained(folder)
                paths = [Path(folder, name) for name in hub.PROCESSOR_FILES]
                files = {path.name: path.read_bytes() for path in paths if path.exists()}
        settings = json.loads(self._own.image_processor.to_json_string())
        whole = json.loads(files.get(PROCESSOR_CONFIG, "{}"))
        if self._options and IMAGE_CONFIG in files:  # anew: an old key may outrank a new one
            named = {"processor_class": type(self._own).__name__}
            files[IMAGE_CONFIG] = _as_json(settings | named)
        if self._options and "image_processor" in whole:
            files[PROCESSOR_CONFIG] = _as_json(whole | {"image_processor": settings})
        template = self._tokenizer.chat_template
        if PROCESSOR_TEMPLATE in files and isinstance(template, str):
            files[PROCESSOR_TEMPLATE] = _as_json({"chat_template": template})
        return files

    def _ids(
        self, text: str, add_special: bool, images: Sequence[ImageRef], layouts: list[list[int]]
    ) -> list[int]:
        """The processor takes long, so each mark gets its layout where that gives the same."""
        rest, spliced = iter(layouts), list[int]()
        for token in self._tokenizer.encode(text, add_special_tokens=add_special):
            spliced += next(rest) if token == self._mark_id else [token]
        if self._splices.get(len(images)):
            return spliced
        whole = self._on_blanks(text, add_special, images)
        # At an end that is ordinary text, a layout could merge with its neighbour.
        added = self._tokenizer.added_tokens_decoder
        is_closed = all(layout[0] in added and layout[-1] in added for layout in layouts)
        self._splices.setdefault(len(images), is_closed and whole == spliced)
        return whole

    def _layout(self, image: ImageRef) -> list[int]:
        if image.size not in self._layouts:
            self._layouts[image.size] = self._on_blanks(self.mark, False, [image])
        return self._layouts[image.size]

    def _on_blanks(self, text: str, add_special: bool, images: Sequence[ImageRef]) -> list[int]:
        from PIL import Image

        blanks = [Image.new("RGB", image.size) for image in images]
        found = self._call(text, add_special, blanks, **LAYOUT_ONLY)
        ids: list[int] = found["input_ids"][0].tolist()
        return ids

    def _call(
        self, text: str, add_special: bool, loaded: list[Any], **options: Any
    ) -> dict[str, Tensor]:
        given = {"text": [text], "images": [loaded], "add_special_tokens": add_special}
        # Again, since the defaults of some processors' calls override their image processor's.
        again = {k: v for k, v in self._options.items() if hasattr(self._own.image_processor, k)}
        return dict(self._own(**given, **again | options, return_tensors="pt"))


def _with_options(image_processor: Any, options: Mapping[str, Any]) -> Any:
    """transformers would only log a name that it does not know."""
    if not options:
        return image_processor
    settings = image_processor.to_dict()
    known = getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", settings)
    if unknown := options.keys() - (known := known.keys() - NOT_OPTIONS):
        raise UserError(
            f"processor_kwargs has {min(unknown)!r}, which this model's image processor does not "
            f"take. Use: {', '.join(sorted(known))}."
        )
    try:
        return type(image_processor).from_dict(settings | dict(options))
    except Exception as error:
        raise UserError(f"processor_kwargs is refused: {describe(error):.300}") from None


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode()
