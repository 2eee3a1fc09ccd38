"""From a transformers decoder to the form that ExecuTorch's LLM runner takes. docs/llm.md describes the steps."""
