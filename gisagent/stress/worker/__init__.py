"""The child process that works on a GPU, with the builtin, torch or simulated engine.

It runs by file path under any interpreter that has torch, so everything here keeps to
Python 3.8 and torch 1.8, and imports nothing of gisagent outside this folder.
Only `pytorch/` imports torch.
"""
