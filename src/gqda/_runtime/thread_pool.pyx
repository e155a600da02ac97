"""The process-wide pool of worker threads. Workers wait and run tasks without the GIL.

`parallel_for` signals idle workers to join its task queue, and runs tasks on the calling thread
too. When the queue is empty, it cancels each signal that no worker has consumed. So it waits only
for workers that are running its tasks, and never for one that is slow to wake, in use by another
call, or absent after a fork.
"""

import atexit
import os
import threading
from collections import deque

cimport cython
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)

cdef enum:
    SPIN_COUNT = 2000  # attempts before blocking: about the 50 µs that it takes to wake a thread
    INTERRUPT_KEY = -1  # sorts before every chunk index, so Ctrl-C has priority over other errors

cdef object idle_workers = deque()
cdef object workers_by_id = {}  # all workers, idle or busy


@cython.final
@cython.internal
cdef class BinarySemaphore:
    """A semaphore whose value is 0 or 1, and initially 0."""

    cdef PyThread_type_lock lock

    def __cinit__(self):
        self.lock = PyThread_allocate_lock()
        if not self.lock:
            raise MemoryError("cannot allocate a lock")
        self.try_acquire()

    def __dealloc__(self):
        if self.lock:
            PyThread_free_lock(self.lock)

    cdef inline void release(self) noexcept nogil:
        PyThread_release_lock(self.lock)

    cdef inline bint try_acquire(self) noexcept nogil:
        """Acquire the semaphore if that needs no wait. Return whether it was acquired."""
        return PyThread_acquire_lock(self.lock, NOWAIT_LOCK)

    cdef void acquire(self) noexcept nogil:
        """Acquire the semaphore, spinning briefly before blocking."""
        cdef int _
        for _ in range(SPIN_COUNT):
            if self.try_acquire():
                return
        PyThread_acquire_lock(self.lock, WAIT_LOCK)


@cython.final
@cython.internal
cdef class TaskQueue:
    """The tasks of one `parallel_for` call, which threads take in index order."""

    cdef TaskFunction function
    cdef void* context
    cdef Py_ssize_t n_tasks, next_index
    cdef BinarySemaphore mutex  # guards n_tasks and next_index

    cdef void run_tasks(self, Py_ssize_t thread_index) noexcept nogil:
        """Run tasks on the current thread until none is left, or one cancels the others."""
        cdef Py_ssize_t task_index
        cdef bint is_empty
        cdef bint is_cancelled = False
        while True:
            self.mutex.acquire()
            if is_cancelled:
                self.n_tasks = 0
            task_index = self.next_index
            is_empty = task_index >= self.n_tasks
            self.next_index += 1
            self.mutex.release()
            if is_empty:
                return
            is_cancelled = self.function(self.context, task_index, thread_index)


@cython.final
@cython.internal
cdef class Worker:
    """A daemon thread that runs the tasks of one queue at a time."""

    cdef BinarySemaphore start_signal  # released by the caller once `queue` is set
    cdef BinarySemaphore done_signal  # released by the worker once it no longer uses `queue`
    cdef void* queue  # a borrowed TaskQueue, or NULL to make the thread exit
    cdef Py_ssize_t worker_id  # the key in workers_by_id
    cdef Py_ssize_t thread_index  # within the current parallel_for call
    cdef object thread

    def __cinit__(self, worker_id):
        self.worker_id = worker_id
        self.start_signal = BinarySemaphore()
        self.done_signal = BinarySemaphore()
        self.thread = threading.Thread(target=self.run_loop, name="gqda", daemon=True)

    def run_loop(self):
        """Wait for a queue and run its tasks, repeatedly, until the queue is NULL."""
        with nogil:
            self.start_signal.acquire()
            while self.queue:
                (<TaskQueue>self.queue).run_tasks(self.thread_index)
                self.done_signal.release()
                self.start_signal.acquire()


cdef start_worker(worker_id):
    """Start an idle worker with this `worker_id`, unless one exists."""
    cdef Worker worker = Worker(worker_id)
    # setdefault is atomic, so of the callers that race for an ID, only one starts a thread.
    if workers_by_id.setdefault(worker_id, worker) is worker:
        try:
            worker.thread.start()
        except BaseException:
            del workers_by_id[worker_id]
            raise
        idle_workers.append(worker)


cdef list acquire_workers(Py_ssize_t worker_count):
    """Remove up to `worker_count` workers from the idle list and return them, without waiting.

    The pool grows to `worker_count` first. Concurrent calls share it, so its size never exceeds
    the largest single request.
    """
    cdef list workers = []
    for worker_id in range(worker_count):
        try:
            if worker_id not in workers_by_id:
                start_worker(worker_id)
        except RuntimeError:  # the process has reached its thread limit, or is exiting
            break
    while len(workers) < worker_count:
        try:
            workers.append(idle_workers.pop())
        except IndexError:
            break
    return workers


cdef int parallel_for(
    TaskFunction function, void* context, Py_ssize_t n_tasks, Py_ssize_t n_threads
) except -1:
    """Call function(context, i, thread_index) for i in range(n_tasks), on up to `n_threads`.

    Tasks start in index order. The caller must hold the GIL, which is released while tasks run.
    """
    cdef Worker worker
    cdef Py_ssize_t thread_index
    cdef TaskQueue queue = TaskQueue.__new__(TaskQueue)
    queue.function = function
    queue.context = context
    queue.n_tasks = n_tasks
    queue.mutex = BinarySemaphore()
    queue.mutex.release()

    cdef list workers = acquire_workers(min(n_threads, n_tasks) - 1)
    for thread_index, worker in enumerate(workers, 1):
        worker.queue = <void*>queue
        worker.thread_index = thread_index
        worker.start_signal.release()
    with nogil:
        queue.run_tasks(0)
    for worker in workers:
        # Cancel the start signal. If that fails, the worker has consumed it and uses the queue.
        if not worker.start_signal.try_acquire():
            with nogil:
                worker.done_signal.acquire()
    idle_workers.extend(workers)
    return 0


cdef bint call_python_task(
    void* context, Py_ssize_t task_index, Py_ssize_t thread_index
) noexcept with gil:
    """Call task(task_index), where `context` is (task, errors). Return whether any task failed."""
    task, errors = <tuple>context
    try:
        task(task_index)
    except BaseException as error:
        errors[task_index if isinstance(error, Exception) else <Py_ssize_t>INTERRUPT_KEY] = error
    return len(errors)


def run_chunks(task, Py_ssize_t n_chunks, Py_ssize_t n_threads):
    """Call task(i) for i in range(n_chunks), on up to `n_threads` threads.

    If tasks raise, the exception with the lowest i is re-raised. The calling thread runs tasks
    too, so it handles Ctrl-C within its current chunk.
    """
    if min(n_threads, n_chunks) < 2:
        for chunk_index in range(n_chunks):
            task(chunk_index)
        return
    errors = {}
    context = (task, errors)
    parallel_for(call_python_task, <void*>context, n_chunks, n_threads)
    if errors:
        raise errors[min(errors)]


def shutdown_pool():
    """Stop and join the idle workers. The next parallel call starts new ones."""
    cdef Worker worker
    while True:
        try:
            worker = idle_workers.pop()
        except IndexError:
            return
        worker.queue = NULL
        worker.start_signal.release()
        workers_by_id.pop(worker.worker_id, None)
        worker.thread.join()


def _reset_pool_after_fork():
    """Discard the records of the parent's workers, whose threads do not exist in the child."""
    idle_workers.clear()
    workers_by_id.clear()


atexit.register(shutdown_pool)
if hasattr(os, "register_at_fork"):
    # Python warns if a multi-threaded process forks, so stop the idle workers first.
    os.register_at_fork(before=shutdown_pool, after_in_child=_reset_pool_after_fork)
