"""respool's node for ComfyUI. This folder goes into ComfyUI's `custom_nodes`."""

from .node import RespoolAccelerate

NODE_CLASS_MAPPINGS = {"RespoolAccelerate": RespoolAccelerate}
NODE_DISPLAY_NAME_MAPPINGS = {"RespoolAccelerate": "Accelerate (respool)"}
