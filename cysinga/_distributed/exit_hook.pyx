"""Acting on the status with which this process exits, which Python shows to no hook."""

cdef extern from *:
    """
    #include <stdio.h>
    #include <stdlib.h>
    #ifdef __GLIBC__
    #include <unistd.h>
    static void cs_abort_job(int status, void *socket) {
        if (!status) return;
        fflush(NULL);
        usleep(300000); /* for the launcher to pass on what the ranks have printed */
        dprintf((int)(size_t)socket, "cmd=abort exitcode=%d\\n", status);
    }
    #define cs_abort_job_at_exit(socket) on_exit(cs_abort_job, (void *)(size_t)(socket))
    #else
    #define cs_abort_job_at_exit(socket) ((void)(socket))
    #endif
    """
    void cs_abort_job_at_exit(int socket)


def abort_job_on_failure(int socket):
    """If the status is not 0, ask the launcher at this PMI socket to end the job with it."""
    cs_abort_job_at_exit(socket)
