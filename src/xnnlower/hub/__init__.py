"""From a pretrained model to the form that one of ExecuTorch's runners takes."""
