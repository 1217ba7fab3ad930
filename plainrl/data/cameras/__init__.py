"""Cameras' frames, and the encoder that turns them into features."""
