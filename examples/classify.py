"""Exports a pretrained ResNet-18 and classifies a photograph.

python examples/classify.py [photograph.jpg]
"""

import sys

import skimage.data

from xnnlower import tools

report = tools.export("timm/resnet18.a1_in1k", "resnet18.pte", progress=print)
print(f"Against transformers: {report.agreement}")
# "chelsea" is by Stefan van der Walt, CC0, as shipped with scikit-image.
for answer in tools.predict("resnet18.pte", sys.argv[1:] or skimage.data.chelsea()).answers:
    print(*(f"{each.score:6.1%}  {each.label}" for each in answer.labels), sep="\n")
