"""The system calls that sandboxed code may make.

Resource limits alone won't do. The one on processes doesn't bind root, and the one on memory counts
neither other processes nor memory that the kernel holds for sockets, pipes and files.
"""

import ctypes
import errno
from typing import IO

# Enough to start Python, import and compute. A name that this CPU has no call for is ignored.
_ALLOWED = """
    execve exit exit_group wait4 arch_prctl set_tid_address set_robust_list rseq futex prlimit64 getrlimit setrlimit
    brk mmap munmap mremap mprotect madvise
    open openat close read readv pread64 write writev lseek dup dup2 dup3 fcntl getdents64 getcwd
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time pselect6 times getrusage
    getpid gettid getuid geteuid getgid getegid getrandom uname sched_getaffinity sched_yield
"""
_ALLOW, _REFUSE = ctypes.c_uint32(0x7FFF0000), ctypes.c_uint32(0x00050000 | errno.EPERM)  # from seccomp.h


def write_filter(file: IO[bytes]) -> None:
    """As the program that `bwrap --seccomp` reads, with the file left at its start."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_REFUSE))
    for name in _ALLOWED.split():
        seccomp.seccomp_rule_add(rules, _ALLOW, seccomp.seccomp_syscall_resolve_name(name.encode()), 0)
    failure = seccomp.seccomp_export_bpf(rules, file.fileno())
    seccomp.seccomp_release(rules)
    if failure:
        raise OSError(-failure, "libseccomp could not write its filter")
    file.seek(0)
