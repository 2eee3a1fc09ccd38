"""Exports DETR for a camera of 600x400 pixels, and draws the boxes that it finds in boxes.png.

python examples/detect.py [photograph.jpg]
"""

import sys

import skimage.data

from xnnlower import tools

tools.export("facebook/detr-resnet-50", "detr.pte", frame=(600, 400), progress=print)
# "coffee" is by Rachel Michetti, CC0, as shipped with scikit-image.
(answer,) = tools.predict("detr.pte", sys.argv[1:] or skimage.data.coffee(), "boxes.png").answers
print(*(f"{box.score:6.1%}  {box.label}" for box in answer.boxes), sep="\n")
