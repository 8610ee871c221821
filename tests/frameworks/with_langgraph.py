from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from weather import Weather, get_weather, text_reward, typed_reward


def with_tool(prompt, sky, base_url, model):
    llm = ChatOpenAI(model=model, base_url=base_url)
    agent = create_agent(llm, tools=[get_weather], system_prompt="Answer briefly.")
    result = agent.invoke({"messages": [{"role": "user", "content": prompt}]})
    return text_reward(result["messages"][-1].content, sky)


def typed(prompt, sky, base_url, model):
    llm = ChatOpenAI(model=model, base_url=base_url)
    agent = create_agent(llm, tools=[get_weather], response_format=Weather)
    result = agent.invoke({"messages": [{"role": "user", "content": prompt}]})
    return typed_reward(result["structured_response"], sky)
