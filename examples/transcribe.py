"""Exports Whisper-tiny for ExecuTorch's speech runner, and transcribes recordings.

python examples/transcribe.py speech.wav...
"""

import sys

from xnnlower import tools

if not sys.argv[1:]:
    sys.exit(__doc__)
report = tools.export("openai/whisper-tiny", "whisper.pte", language="en", progress=print)
print(*(answer.text for answer in tools.predict("whisper.pte", sys.argv[1:]).answers), sep="\n")
print(f"On Android:\n{report.kotlin}")
