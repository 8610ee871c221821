"""An agent of OpenAI's Agents SDK, with the tools of server.py. It knows nothing of the trainer."""

import re

from agents import Agent, OpenAIProvider, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp

INSTRUCTIONS = "Look up the item's price. Once you have it, convert it. Answer briefly."


async def play(prompt, answer, base_url, model):
    provider = OpenAIProvider(base_url=base_url, api_key="none")
    config = RunConfig(model_provider=provider, tracing_disabled=True)
    async with MCPServerStreamableHttp({"url": "http://127.0.0.1:8765/mcp"}) as shop:
        agent = Agent(name="Clerk", instructions=INSTRUCTIONS, model=model, mcp_servers=[shop])
        result = await Runner.run(agent, prompt, run_config=config)
    return float(str(answer) in re.findall(r"\d+", result.final_output))
