"""python serve_openenv.py PORT KIND [SESSIONS]"""

import os
import sys
import time

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Count(Action):
    number: int


class Move(Action):
    """Move in a direction."""

    number: int
    direction: str = "up"


class Heard(Observation):
    text: str


class Sum(Environment):
    """Two numbers, of which each is its own reward."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, answer=None):
        self.steps = 0
        return Heard(text=f"Task {seed} {answer}.", metadata={"hidden": 1})

    def step(self, action):
        said = action.message if isinstance(action, Say) else action.number
        if said == "die":
            os._exit(1)
        if said == "hang":
            time.sleep(20)
        number, self.steps = int(said), self.steps + 1
        return Heard(text=f"Heard {number}.", reward=number, done=self.steps == 2)

    @property
    def state(self):
        return State(step_count=self.steps)


class Tools(MCPEnvironment):
    def __init__(self):
        server, self.total = FastMCP("sum"), 0

        @server.tool
        def add(number: int) -> int:
            """Add to the total."""
            self.total += number
            return self.total

        super().__init__(server)

    def reset(self, **others):
        return Observation()

    def _step_impl(self, action, **others):
        raise NotImplementedError

    @property
    def state(self):
        return State(step_count=self.total)


if __name__ == "__main__":
    port, kind, *sessions = sys.argv[1:]
    parts = {action.__name__: (Sum, action, Heard) for action in (Say, Count, Move)}
    app = create_app(
        *parts.get(kind, (Tools, CallToolAction, CallToolObservation)),
        max_concurrent_envs=int(sessions[0]) if sessions else None,
    )
    # Pings at a short interval, which the client must answer while the model samples.
    pings = {"ws_ping_interval": 1, "ws_ping_timeout": 4}
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="critical", **pings)
