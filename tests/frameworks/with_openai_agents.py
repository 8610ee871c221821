from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from weather import Weather, get_weather, text_reward, typed_reward

TOOLS = [function_tool(get_weather)]


def with_tool(prompt, sky, base_url, model):
    agent = Agent(name="Assistant", instructions="Answer briefly.", model=model, tools=TOOLS)
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url))
    return text_reward(Runner.run_sync(agent, prompt, run_config=config).final_output, sky)


async def typed(prompt, sky, base_url, model):
    agent = Agent(name="Assistant", model=model, tools=TOOLS, output_type=Weather)
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url))
    return typed_reward((await Runner.run(agent, prompt, run_config=config)).final_output, sky)
