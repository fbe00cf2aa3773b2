"""Running a command under a seccomp filter that notes and refuses each attempt to make a socket.

The kernel applies it to native code, threads and all descendants, from their first instruction.
A caller that ignores the refusal is noted all the same. It needs Linux 5.0, and no privileges.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# For each processor: the kernel's code for it, and the numbers of seccomp, socket and socketpair.
_CALLS = {"x86_64": (0xC000003E, 317, 41, 53), "aarch64": (0xC00000B7, 277, 198, 199)}
CAN_WATCH = sys.platform == "linux" and platform.machine() in _CALLS
# A ring can make sockets without a further call.
_IO_URING_SETUP = 425
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_RECEIVE, _SEND = 0xC0502100, 0xC0182101


def run_without_sockets(command, **options):
    """The finished command, and the family of each socket that it asked for.

    Only Unix socket pairs are let through. They have no address, and join a worker to its parent.
    """
    # A filter stays with the thread that sets it, and with what that thread starts.
    with ThreadPoolExecutor(1) as thread:
        listener, asked = thread.submit(_set_filter).result(), []
        try:
            run = thread.submit(subprocess.run, command, capture_output=True, text=True, **options)
            waiting = select.poll()
            waiting.register(listener, select.POLLIN)
            while not run.done():
                if waiting.poll(50):
                    asked.append(_refuse(listener))
        finally:
            os.close(listener)
    return run.result(), asked


def _set_filter():
    processor, seccomp, single, pair = _CALLS[platform.machine()]
    # Each step is an operation, how many steps to skip if true and if false, and a value.
    steps = [
        (_LOAD, 0, 0, 4),  # The processor, since another's calls have other numbers.
        (_IF_EQUAL, 0, 6, processor),
        (_LOAD, 0, 0, 0),  # The call.
        (_IF_EQUAL, 4, 0, single),
        (_IF_EQUAL, 3, 0, _IO_URING_SETUP),
        (_IF_EQUAL, 0, 3, pair),
        (_LOAD, 0, 0, 16),  # The family.
        (_IF_EQUAL, 1, 0, socket.AF_UNIX),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    listener = libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, _NEW_LISTENER)), program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), "The kernel takes no seccomp filter with a listener.")
    return listener


def _refuse(listener):
    fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
    key, call, family = struct.unpack_from("Q8xi12xi", notice)
    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, -errno.EACCES, 0))
    is_socket = call in _CALLS[platform.machine()][2:]
    return socket.AddressFamily(family).name if is_socket else f"system call {call}"
