"""What the workers run. Every peer's workers import this module, so it imports next to nothing at the top."""

import os
import time


def echo(value):
    return value


def nap(seconds):
    time.sleep(seconds)
    return os.getpid()
