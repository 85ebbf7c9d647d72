"""The locks that callers' threads acquire."""

from helpers.processes import get_output, start_script


def test_interrupt_never_leaves_the_lock_held():
    source = """
        import random, signal
        from shardivf.common.locks import Lock

        def acquire_repeatedly(lock):
            while True:
                with lock:
                    pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        held_count = 0
        for _ in range(2000):
            lock = Lock()
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
                acquire_repeatedly(lock)
            except KeyboardInterrupt:
                held_count += lock.locked()
        print(held_count)
    """
    assert get_output(start_script(source)) == "0"


def test_interrupt_while_waiting_leaves_the_lock_with_its_holder():
    source = """
        import signal, threading
        from shardivf.common.locks import Lock

        lock = Lock()
        is_held = threading.Event()
        may_release = threading.Event()

        def hold_lock():
            with lock:
                is_held.set()
                may_release.wait()

        threading.Thread(target=hold_lock).start()
        is_held.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with lock:
                print("entered")
        except KeyboardInterrupt:
            print(lock.locked())
        may_release.set()
    """
    assert get_output(start_script(source)) == "True"
