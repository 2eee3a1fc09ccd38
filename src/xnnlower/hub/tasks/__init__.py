"""Pretrained models for images, text and speech, as files that take what an app has and give its answer."""
