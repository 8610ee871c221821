import dspy
from weather import Weather, get_weather, text_reward, typed_reward


class Forecast(dspy.Signature):
    question: str = dspy.InputField()
    answer: Weather = dspy.OutputField()


def with_tool(prompt, sky, base_url, model):
    agent = dspy.ReAct("question -> answer", tools=[get_weather])
    with dspy.context(lm=dspy.LM(f"openai/{model}", api_base=base_url)):
        return text_reward(agent(question=prompt).answer, sky)


def typed(prompt, sky, base_url, model):
    agent = dspy.ReAct(Forecast, tools=[get_weather])
    with dspy.context(lm=dspy.LM(f"openai/{model}", api_base=base_url)):
        return typed_reward(agent(question=prompt).answer, sky)
