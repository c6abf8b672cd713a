"""Which event loop the calling thread runs. asyncio has no public way to set that, or to ask without an exception."""

import asyncio

running_loop = asyncio._get_running_loop
set_running_loop = asyncio._set_running_loop
