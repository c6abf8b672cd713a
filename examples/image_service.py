"""An image service that blurs each picture in tiles, on every core. It needs FastAPI, uvicorn and Pillow.

$ uvicorn examples.image_service:app
$ curl --data-binary @photo.jpg "localhost:8000/blur?radius=8" --output blurred.png
"""

import io
import math
from functools import partial
from typing import Annotated

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request, Response
from PIL import Image, ImageFilter

import aiopool
from aiopool.fastapi import cancel_on_disconnect, install

MOST_BYTES = 32 << 20
MOST_PIXELS = 50_000_000
TILE_ROWS = 256

# In processes, a decoder that crashes on a bad file costs one request and not the server.
pool = aiopool.Pool(backend="process", max_pending=64, preload=[__name__])
app = FastAPI()
install(app, pool)


@pool.offload(queue_timeout=2, timeout=10)
def decode(data: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP"]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            return np.asarray(image.convert("RGB"))
    except Image.DecompressionBombError:
        raise HTTPException(413, f"The image has more than {MOST_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError):
        raise HTTPException(415, "The body is not a whole PNG, JPEG or WebP image.") from None


def blur_tile(radius: float, tile: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(tile).filter(ImageFilter.GaussianBlur(radius)))


@pool.offload(priority=2)  # Later stages go first, so that a request which has begun is soon out of the way.
def encode(pixels: np.ndarray) -> bytes:
    output = io.BytesIO()
    Image.fromarray(pixels).save(output, "PNG", compress_level=1)
    return output.getvalue()


async def blurred(data: bytes, radius: float) -> bytes:
    pixels = await decode(data)
    halo = 3 * (math.ceil(radius) + 1)  # Pillow makes three box blurs. With their reach around it, a tile has no seam.
    pixels = await pool.map_blocks(partial(blur_tile, radius), pixels, halo=halo, block_size=TILE_ROWS, priority=1)
    return await encode(pixels)


@app.post("/blur")
async def blur(request: Request, radius: Annotated[float, Query(gt=0, le=50)] = 4) -> Response:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MOST_BYTES:
            raise HTTPException(413, f"The body has more than {MOST_BYTES:,} bytes.")
    return Response(await cancel_on_disconnect(request, blurred(bytes(data), radius)), media_type="image/png")
