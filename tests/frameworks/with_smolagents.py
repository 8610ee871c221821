from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool
from weather import Sky, Weather, get_weather, text_reward, typed_reward

WEATHER = tool(get_weather)


@tool
def final_answer(sky: Sky, umbrella: bool) -> object:
    """Give the final answer.

    Args:
        sky: What the sky is like.
        umbrella: Whether to take one.
    """
    return Weather(sky=sky, umbrella=umbrella)


def with_tool(prompt, sky, base_url, model):
    agent = CodeAgent(tools=[WEATHER], model=OpenAIModel(model, api_base=base_url))
    return text_reward(agent.run(prompt), sky)


def typed(prompt, sky, base_url, model):
    """In smolagents, the output's type is that of the tool `final_answer`."""
    llm = OpenAIModel(model, api_base=base_url)
    agent = ToolCallingAgent(tools=[WEATHER, final_answer], model=llm)
    return typed_reward(agent.run(prompt), sky)
