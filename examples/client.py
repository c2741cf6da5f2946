"""Stream an answer from a running `headrace serve`, then have the model call a tool. Needs `pip install openai`."""

import argparse
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY") or "none")
args = parser.parse_args()

client = OpenAI(base_url=f"{args.url}/v1", api_key=args.api_key)
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 256}

question = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(messages=question, stream=True, **settings):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

weather = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
response = client.chat.completions.create(
    messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
    tools=[{"type": "function", "function": weather}],
    tool_choice="required",
    **settings,
)
for call in response.choices[0].message.tool_calls or []:
    print(call.function.name, call.function.arguments)
