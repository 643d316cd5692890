"""A beam search over edits to a program. Each edit is tried in a fork, so nothing is ever undone or set up twice.

Start `coppice up`, then: eval "$(coppice env)"; python tree_search.py
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from coppice import AsyncClient, AsyncSandbox

PROGRAM = "double() { echo $(($1 + 2)); }\nhalve() { echo $(($1 / 3)); }\n"
TESTS = ". ./sums.sh; [ $(double 5) = 10 ] && echo ok; [ $(halve 12) = 6 ] && echo ok"
PERFECT, WIDTH, DEPTH = 2, 1, 3


@dataclass
class Node:
    sandbox: AsyncSandbox
    edits: list[str]
    score: int


def propose(node: Node) -> list[str]:
    """Ask your model here."""
    return [edit for edit in ["s,+ 2,- 2,", "s,+ 2,* 2,", "s,/ 3,/ 2,"] if edit not in node.edits]


async def attempt(fork: AsyncSandbox, edits: list[str]) -> Node:
    await fork.exec(["sed", "-i", edits[-1], "sums.sh"])
    return Node(fork, edits, (await fork.exec(TESTS)).stdout.count("ok"))


async def expand(node: Node, made: AsyncExitStack) -> list[Node]:
    edits = propose(node)
    forks = [await made.enter_async_context(fork) for fork in await node.sandbox.fork(len(edits))]
    return await asyncio.gather(*(attempt(fork, [*node.edits, edit]) for fork, edit in zip(forks, edits)))


async def main() -> None:
    async with AsyncExitStack() as made:
        root = await made.enter_async_context(await AsyncClient().create())
        await root.files.write("sums.sh", PROGRAM)
        beam = [Node(root, [], 0)]
        for _ in range(DEPTH):
            families = await asyncio.gather(*(expand(node, made) for node in beam))
            ranked = sorted((node for family in families for node in family), key=lambda node: -node.score)
            await asyncio.gather(*(node.sandbox.delete() for node in beam + ranked[WIDTH:]))
            beam = ranked[:WIDTH]
            print(f"{beam[0].score} of {PERFECT} tests pass after {beam[0].edits}")
            if beam[0].score == PERFECT:
                break
        print(await beam[0].sandbox.files.read_text("sums.sh"), end="")


if __name__ == "__main__":
    asyncio.run(main())
