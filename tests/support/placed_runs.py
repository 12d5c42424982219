"""Checks that random graphs, with each node on a random device, give the results of one device.

python -m support.placed_runs FIRST:LAST DEVICE...   (alone, or under mpiexec)
"""

import random
import sys


def check(seed, devices, world):
    from support import assert_close, graph_of, session_of
    from support.random_graphs import random_graph
    from tfl.devices.discovery import Machine
    from tfl.engine.runtime.lowering.step_program import Mode

    def two_steps(session):
        results = [list(session.run(graph.outputs, case.feeds, Mode(training=True)).values()) for _ in range(2)]
        return [*results, [value for _, value in sorted(session.values().items())]]

    case, rng = random_graph(seed), random.Random(seed)
    graph = graph_of(case.text)
    expected = two_steps(session_of(graph))
    by_line = {}
    for node in graph.nodes:  # Some graphs scatter every op, and the others every line.
        node.device = by_line.setdefault(node.name if seed % 2 else node.owner.split(".")[0], rng.choice(devices))
    assert_close(two_steps(session_of(graph, Machine("numpy", world))), expected, 1e-3, case.text)


if __name__ == "__main__":
    from tfl.cli.cluster.ranks import announced_size
    from tfl.engine.program.world import ALONE

    world = ALONE
    if announced_size() > 1:
        from tfl.devices.cluster.mpi import MpiWorld

        world = MpiWorld()
    for seed in range(*map(int, sys.argv[1].split(":"))):
        check(seed, sys.argv[2:], world)
    if world is not ALONE:
        world.finish(0, None, print, int)
    print("all agree")
