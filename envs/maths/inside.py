"""The program inside the sandbox: it takes on its limits, then runs the code on its standard input."""

import ast
import os
import random
import resource
import sys


def run(code: bytes) -> None:
    """As in a notebook, the value of a closing expression is printed."""
    program, names = ast.parse(code, "code"), {"__name__": "__main__", "exit": sys.exit, "quit": sys.exit}
    last = program.body.pop() if program.body and isinstance(program.body[-1], ast.Expr) else None
    exec(compile(program, "code", "exec"), names)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), "code", "eval"), names)
        if value is not None:
            print(value)


if __name__ == "__main__":
    seed, seconds, memory, output = map(int, sys.argv[1:5])
    sys.path += sys.argv[5:]
    random.seed(seed)
    for kind, limit in {
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: output,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }.items():
        resource.setrlimit(kind, (limit, limit))
    os.dup2(1, 2)
    try:
        run(sys.stdin.buffer.read())
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
