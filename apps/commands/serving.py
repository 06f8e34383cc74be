"""The command that offers a model to other programs: serve."""

from typing import Annotated

import typer

from ..server.limits import Limits
from . import options

app = typer.Typer()


def _limits(
    max_megabytes: Annotated[float, typer.Option(min=0, help="A request's size.")] = Limits.megabytes,
    max_megapixels: Annotated[
        float, typer.Option(min=0, help="A request's pixels, in all.")
    ] = Limits.megapixels,
    max_images: Annotated[int, typer.Option(min=0, help="A request's pictures.")] = Limits.images,
    max_running: Annotated[int, typer.Option(min=1, help="Requests answered at once.")] = Limits.running,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait besides.")] = Limits.queue,
) -> options.Values:
    return {name.removeprefix("max_"): value for name, value in locals().items()}


def _settings(
    max_tiles: options.MaxTiles = None,
    system_prompt: options.SystemPrompt = None,
    think: options.Think = None,
    frame_times: options.FrameTimes = None,
    max_new_tokens: options.MaxNewTokens = None,
    reasoning_tokens: options.ReasoningTokens = None,
    base: options.Base = None,
    extra_body: options.ExtraBody = None,
) -> options.Values:
    """No --frames, since every picture is shown, and sampling is the request's affair."""
    return options.settings_from(**locals())


@app.command()
@options.grouped(limits=_limits, settings=_settings)
def serve(
    *,
    model: options.Model = options.DEFAULT_MODEL,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets in other machines, with a key.")] = "127.0.0.1",
    no_auth: options.NoAuth = False,
    name: Annotated[str | None, typer.Option(help="What clients call the model.  [default: --model]")] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    settings: options.Values,
    cache_megabytes: Annotated[
        float | None, typer.Option(min=0, help="Memory for the pictures and conversations seen lately.")
    ] = None,
    limits: options.Values,
) -> None:
    """Offer a model to any client of OpenAI's chat API."""
    from ..server.listening import serve as run

    loading = {"device": device, "dtype": dtype, "settings": settings, "cache_megabytes": cache_megabytes}
    run(model, host, port, name, Limits(**limits), no_auth, **loading)
