"""A taskset of verifiers, with a tool and two rewards."""

import verifiers.v1 as vf
import weather

__all__ = ["Skies"]


class Station(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def get_weather(self, city: str) -> str:
        """Get the weather in a city."""
        return weather.get_weather(city)


class SkyData(vf.TaskData):
    sky: str


class SkyTask(vf.Task[SkyData]):
    @classmethod
    def toolsets(cls, config):
        return [Station(vf.ToolsetConfig())]

    @vf.reward
    async def right(self, trace) -> float:
        return float(self.data.sky in trace.last_reply)

    @vf.reward(weight=0.25)
    async def brief(self, trace) -> float:
        return float(len(trace.last_reply) <= 5)


class Skies(vf.Taskset[SkyTask]):
    def load(self):
        for city, sky in weather.SKIES.items():
            yield SkyTask(SkyData(prompt=f"How is the sky over {city}?", sky=sky), self.config.task)


if __name__ == "__main__":
    Station.run()
