"""Exports SmolLM2-135M-Instruct, which takes a few minutes, and asks it a question on ExecuTorch's LLM runner."""

from xnnlower import tools

tools.llm("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.pte", progress=print)
answer = tools.generate("smol.pte", "Why is the sky blue?", on_text=lambda text: print(text, end="", flush=True))
print(f"\n{len(answer.tokens)} tokens, at {answer.tokens_per_second:.0f} a second")
