"""A module that sets up its logging when it is imported, and so does it in the caller and in each worker."""

import logging
import sys
from contextvars import ContextVar

request_id = ContextVar("request_id", default="-")
log = logging.getLogger("chatty")


def stamp(record):
    record.msg = f"[{request_id.get()}] {record.msg}"
    return True


log.addFilter(stamp)
log.addHandler(logging.StreamHandler(sys.stdout))
log.propagate = False


def say(level, text):
    log.log(level, text)
