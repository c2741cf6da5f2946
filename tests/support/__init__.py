REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
