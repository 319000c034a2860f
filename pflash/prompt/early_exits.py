"""Ends a template's loop once it has nothing left to do.

Plain Jinja has no `break`, so templates set a flag and idle through all further messages. Gemma 4's do that for each
message, which would take seconds in a long conversation.
"""

from jinja2 import nodes


def with_early_exits(template: nodes.Template) -> nodes.Template:
    for loop in template.find_all(nodes.For):
        if len(loop.body) != 1 or loop.else_ or loop.test or not isinstance(branch := loop.body[0], nodes.If):
            continue
        # A round that does nothing cannot change the flag, so every later one would do nothing too.
        if _is_flag(branch.test, loop) and not branch.body:
            branch.body = [nodes.Break(lineno=branch.lineno)]
        elif _is_flag(branch.test, loop) and not (branch.elif_ or branch.else_):
            branch.else_ = [nodes.Break(lineno=branch.lineno)]
    return template


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """`name.flag` or its negation, where the loop does not set that name."""
    flag = test.node if isinstance(test, nodes.Not) else test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return False
    return isinstance(loop.target, nodes.Name) and flag.node.name not in (loop.target.name, "loop")
