"""Import every module, then run the commands in the arguments, without the names that Windows lacks.

Other libraries have their own code for Windows, which cannot run here, so they keep those names. Ours gets
copies of the standard modules without them.
"""

import builtins
import importlib
import json
import pkgutil
import sys
import types

ABSENT_MODULES = {"fcntl", "termios", "pwd", "grp", "resource", "pty", "tty", "posix", "syslog"}
ABSENT_NAMES = {
    "os": "fork register_at_fork killpg getuid geteuid getgid getpgid setsid sched_getaffinity "
    "sched_setaffinity pread pwrite nice uname sysconf mkfifo getloadavg statvfs chown fchmod wait WNOHANG "
    "O_PATH O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_CLOEXEC posix_fadvise",
    "signal": "SIGUSR1 SIGUSR2 SIGKILL SIGHUP SIGXCPU SIGALRM SIGPIPE SIGCHLD SIGSTOP SIGQUIT SIG_BLOCK "
    "SIG_SETMASK pthread_kill pthread_sigmask alarm setitimer",
    "socket": "AF_UNIX SO_PEERCRED SO_BINDTODEVICE send_fds recv_fds",
    "select": "poll epoll POLLIN",
    "mmap": "MADV_RANDOM MADV_DONTNEED MAP_SHARED PROT_READ",
}
real_import = builtins.__import__


class Reduced(types.ModuleType):
    def __getattr__(self, name):
        if name in ABSENT_NAMES[self.__name__].split():
            raise AttributeError(f"Windows has no {self.__name__}.{name}")
        return getattr(sys.modules[self.__name__], name)


def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
    module = real_import(name, globals, locals, fromlist, level)
    if not (globals or {}).get("__name__", "").startswith("orchestrator"):
        return module
    if name in ABSENT_MODULES:
        raise ModuleNotFoundError(f"Windows has no {name}")
    if name in ABSENT_NAMES:
        for each in set(fromlist or ()) & set(ABSENT_NAMES[name].split()):
            raise ImportError(f"Windows has no {name}.{each}")
        return Reduced(name)
    return module


def main():
    builtins.__import__ = import_as_on_windows
    import orchestrator
    from orchestrator.cli.main import dispatch

    statuses = [dispatch(json.loads(command)) for command in sys.argv[1:]]
    for module in pkgutil.walk_packages(orchestrator.__path__, "orchestrator."):
        if not module.name.endswith("__main__"):
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if error.name is None or error.name.startswith("orchestrator"):  # and not an extra's
                    raise
    print(json.dumps(statuses))


if __name__ == "__main__":
    main()
