"""What every framework's agents share: a tool, a type for the output, and the reward."""

from typing import Literal

from pydantic import BaseModel

Sky = Literal["sunny", "cloudy"]
SKIES = {"Oslo": "cloudy", "Lima": "sunny", "Perth": "sunny", "Dublin": "cloudy"}


class Weather(BaseModel):
    sky: Sky
    umbrella: bool


def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return f"The station reports a {SKIES[city]} sky."


def text_reward(answer, sky):
    return float(sky in str(answer))


def typed_reward(answer, sky):
    return float(Weather.model_validate(answer, strict=True).sky == sky)
