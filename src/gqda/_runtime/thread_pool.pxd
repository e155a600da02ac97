# Runs task `task_index`. `thread_index` is 0 on the calling thread, and below n_threads on the
# workers, so it can select per-thread scratch memory. Returning True cancels the unstarted tasks.
ctypedef bint (*TaskFunction)(
    void* context, Py_ssize_t task_index, Py_ssize_t thread_index
) noexcept nogil

cdef int parallel_for(
    TaskFunction function, void* context, Py_ssize_t n_tasks, Py_ssize_t n_threads
) except -1
