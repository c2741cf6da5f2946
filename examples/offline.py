"""Complete a batch of prompts in this process, then get an answer that fits a JSON schema."""

import argparse

from headrace import LLM, SamplingParams, StructuredOutputsParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")

with LLM(parser.parse_args().model) as llm:
    prompts = ["The capital of France is", "One, two, three,"]
    for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

    schema = {
        "type": "object",
        "properties": {"country": {"type": "string"}, "capital": {"type": "string"}},
        "required": ["country", "capital"],
        "additionalProperties": False,
    }
    params = SamplingParams(temperature=0, max_tokens=256, structured_outputs=StructuredOutputsParams(json=schema))
    (answer,) = llm.chat([{"role": "user", "content": "What is the capital of France? Answer in JSON."}], params)
    print(answer.outputs[0].text)
