"""The ZeroMQ helpers send each message as one frame, and their timeouts tolerate signals."""

import numpy as np
import zmq
from helpers.processes import get_output, start_script

from shardivf_workers.serialization import decode_message, encode_message
from shardivf_workers.sockets import receive_frames, send_message


def test_arrays_of_unaligned_sizes_are_sent_in_one_frame():
    """With several frames, libzmq aborts a process that closes a socket while its peer exits."""
    arrays = [
        np.arange(3, dtype=np.uint8),
        np.arange(100_001, dtype=np.int32),
        np.arange(2),
        np.empty(0, np.float32),
    ]
    with (
        zmq.Context() as context,
        context.socket(zmq.PAIR) as sender,
        context.socket(zmq.PAIR) as receiver,
    ):
        sender.bind("inproc://test")
        receiver.connect("inproc://test")
        send_message(sender, encode_message(arrays))
        frames = receive_frames(receiver)
    assert len(frames) == 1
    decoded_arrays = decode_message(frames)
    assert [array.tolist() for array in decoded_arrays] == [array.tolist() for array in arrays]


def test_signals_neither_restart_nor_shorten_a_wait():
    source = """
        import signal
        import statistics
        import time

        import zmq

        from shardivf_workers import sockets

        socket = sockets.create_socket(sockets.create_context(), zmq.DEALER)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        signal_counts = []
        for _ in range(9):
            interruptions = []
            signal.signal(signal.SIGALRM, lambda *_: interruptions.append(None))
            start_time = time.monotonic()
            assert not sockets.wait_for_message(socket, 0.02)
            assert time.monotonic() - start_time >= 0.02
            signal_counts.append(len(interruptions))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(statistics.median(signal_counts))
    """
    # The timer fires 40 times within the timeout, and a loaded machine delivers fewer signals.
    assert int(get_output(start_script(source))) < 100
