"""What earlier formats left unsaid, said in today's terms. No other code tells formats apart.

Files are migrated as they are read, and stay as they are on the disk. A field that an earlier
format lacks needs nothing here if its default in schema.py is what that format did.
"""

from dataclasses import asdict
from typing import Any

from grpo.config.settings import NO_IMAGES
from grpo.records import Conventions
from grpo.storage.schema import CONFIG, PROGRESS

_FORMAT_2 = Conventions(
    causal_lm_class=True,
    trains_all_layers=True,
    reads_row_options=False,
    ends_at_template_token=False,
    parses_replies=False,
    merges_repeated_rows=False,
)


def migrate(name: str, content: Any) -> Any:
    """The parsed content of a run's file of that name. Damage is left for its reader to find."""
    if name == CONFIG and content:
        return {"method": "grpo"} | content  # format 1 knew no other
    origin = content.get("origin") if name == PROGRESS and isinstance(content, dict) else None
    if not (isinstance(origin, dict) and isinstance(settings := origin.get("settings"), dict)):
        return content

    unsaid = {"base_precision": "float32"}
    if "processor_kwargs" not in settings:  # it began before images were read
        unsaid["image_column"] = NO_IMAGES
    missing = {key: value for key, value in unsaid.items() if key not in settings}
    origin = origin | {"settings": settings | missing}  # in their order, as they are saved again
    if "conventions" not in origin and origin.get("began_in_format", 2) == 2:
        origin["conventions"] = asdict(_FORMAT_2)
    return content | {"origin": origin}
