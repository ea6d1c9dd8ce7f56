"""Checks a finished statement tree for the faults that a C++ compiler would pass, or report far from their
cause."""

from minifuser.codegen import tree
from minifuser.codegen.tree import Array, Barrier, Block, CopyAsync, For, If, Let, Return, Wait, find, walk
from minifuser.errors import CompileError


def verify_tree(statements: Block) -> None:
    if unprintable := [x for x in walk(statements) if type(x).__module__ != tree.__name__]:
        raise CompileError(f"no pass has spelled out {type(unprintable[0]).__name__}")
    declared = {x.name for x in walk(statements) if isinstance(x, Let | Array | For)}
    _verify_block(statements, declared, {"threadIdx": True}, is_divergent=False)
    if find(statements, CopyAsync):
        kinds = [type(x) for x in walk(statements) if isinstance(x, CopyAsync | Wait)]
        if kinds[-1] is not Wait:
            raise CompileError("nothing waits for an asynchronous copy")


def _verify_block(statements: Block, declared: set[str], outer: dict[str, bool], is_divergent: bool) -> None:
    """`outer` has the names in scope, each with whether it differs among the threads of a block."""
    scope, own = dict(outer), set[str]()
    for statement in statements:
        counter = {statement.name} if isinstance(statement, For) else set()
        mentions = statement.mentions - counter
        if unknown := (mentions & declared) - scope.keys():
            raise CompileError(f"{min(unknown)} is used outside its scope")
        differs = any(scope.get(name) for name in mentions)
        if is_divergent and isinstance(statement, Barrier | Return):
            raise CompileError(f"only some threads of a block reach {statement}")
        for inner in statement.blocks.values():
            branches = differs and isinstance(statement, If | For)
            _verify_block(inner, declared, scope | dict.fromkeys(counter, differs), is_divergent or branches)
        if isinstance(statement, Let | Array):
            if statement.name in own or statement.name in mentions:
                raise CompileError(f"{statement.name} is declared twice, or from itself")
            own.add(statement.name)
            scope[statement.name] = differs or isinstance(statement, Array)
