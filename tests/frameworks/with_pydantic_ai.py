from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from weather import Weather, get_weather, text_reward, typed_reward


def with_tool(prompt, sky, base_url, model):
    llm = OpenAIResponsesModel(model, provider=OpenAIProvider(base_url=base_url))
    agent = Agent(llm, instructions="Answer briefly.", tools=[get_weather])
    return text_reward(agent.run_sync(prompt).output, sky)


async def typed(prompt, sky, base_url, model):
    llm = OpenAIResponsesModel(model, provider=OpenAIProvider(base_url=base_url))
    agent = Agent(llm, tools=[get_weather], output_type=Weather)
    return typed_reward((await agent.run(prompt)).output, sky)
