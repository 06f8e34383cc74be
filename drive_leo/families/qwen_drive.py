"""Qwen-Drive: a Qwen3.5 under another name, with a prompt and frame sizes of its own.

Its planning and perception heads lie in subfolders, which are never read.
"""

from typing import Any

from drive_leo.families.family import Wrapper

# ChatML with no think block, unless one is asked for. The publisher builds its prompts in code.
_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content %}
            {%- if part.type in ('image', 'image_url') %}
                {{- '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- elif part.type in ('video', 'video_url') %}
                {{- '<|vision_start|><|video_pad|><|vision_end|>' }}
            {%- else %}
                {{- part.text }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined %}
        {{- '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}
    {%- endif %}
{%- endif %}
"""


def _images(written: dict[str, Any]) -> dict[str, Any]:
    vision = written["vlm_config"]["vision_config"]
    side = vision["patch_size"] * vision["spatial_merge_size"]
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 4 * side**2, "longest_edge": written.get("current_image_pixels", 921600)},
        "patch_size": vision["patch_size"],
        "merge_size": vision["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }


WRAPPER = Wrapper(config_key="vlm_config", prefix="vlm.", template=_TEMPLATE, images=_images)
